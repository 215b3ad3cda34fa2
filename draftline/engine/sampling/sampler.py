"""Changes each row of logits so that its argmax is the token that its request should get.

It is part of the round's graph. What differs between requests is in tables by slot, which are written at admission.
"""

import torch

from draftline.engine.request import Penalties
from draftline.engine.runner.scatter import Scatter, words, write
from draftline.engine.sampling.guide_masks import GuideMasks
from draftline.engine.sampling.logits_processors import LogitsProcessors
from draftline.engine.sampling.ratio_test import force_ratio_test
from draftline.engine.sequence import Sequence
from draftline.kernels.controls import BIASED, GUIDED, MAX_TOP_LOG_PROBS, PENALISED, SCORED, Controls
from draftline.kernels.records import upload
from draftline.rounds.batch_config import CONTROL_FIELDS
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec

_NO_PROCESSORS = LogitsProcessors(None, None, None)


class Sampler:
    def __init__(self, state: BatchState, scatter: Scatter, masks: GuideMasks) -> None:
        config = state.config
        self._state, self._masks, self._fields = state, masks, scatter.table(state.control_fields.T)
        self._ban_addresses = scatter.table(state.ban_addresses[:, None].view(torch.int32))
        fields = dict(zip(CONTROL_FIELDS, state.control_fields, strict=True))
        fields |= {name: fields[name].view(torch.float32) for name in ("repetition", "presence", "frequency")}
        by_slot = config.max_batch_size, config.vocab_size
        bias, counts = state.logits.new_empty(by_slot), state.tokens.new_empty(by_slot)
        self._controls = Controls(**fields, ban_addresses=state.ban_addresses, bias=bias, counts=counts)
        self._bans: dict[int, torch.Tensor] = {}
        self._raw = torch.empty_like(state.logits)
        self.scores = state.logits.new_empty(config.max_batch_size, config.widest + 1, 1 + 2 * MAX_TOP_LOG_PROBS)
        """By entry and new token: its log-probability, those of the likeliest tokens, and their ids."""

    def admit(self, sequence: Sequence) -> None:
        state, controls, slot = self._state, self._controls, sequence.slot
        processors = bias, penalties, bans = sequence.processors or _NO_PROCESSORS
        if bias is not None:
            write(controls.bias[slot], bias)
        if penalties:
            counts = processors.counts(sequence.prefill_ids, sequence.prompt_length, state.config.vocab_size)
            write(controls.counts[slot], counts)
        self._bans.pop(slot, None)
        if bans is not None:
            self._bans[slot] = upload(bans, state.device)
            self._ban_addresses.put(slot, words("q", self._bans[slot].data_ptr()))
        flags = BIASED * (bias is not None) + PENALISED * bool(penalties)
        flags += SCORED * sequence.is_scored + GUIDED * bool(sequence.guide)
        strengths = penalties or Penalties()
        fields = [
            flags,
            *words("f", strengths.repetition, strengths.presence, strengths.frequency),
            sequence.request.returns.top_log_probs,
            self._masks.admit(sequence),
            *((0, 0) if bans is None else bans.shape),
        ]
        self._fields.put(slot, fields)

    def sample(self, spec: RoundSpec) -> None:
        state = self._state
        if spec.controlled and not spec.strict:
            self._process(spec)
        if spec.sampled:
            choices = state.locate(state.index(spec).choices)
            state.kernels.perturb(state.logits[: spec.num_logits], state.sampling, choices.slots, choices.positions)

    def judge_client_drafts(self, spec: RoundSpec, sequences: list[Sequence]) -> None:
        """Comes before `sample` in a strict round."""
        if spec.controlled:
            self._process(spec)
        for logits, sequence in zip(_by_entry(self._state.logits, spec), sequences, strict=False):
            if (drafts := sequence.request.client_drafts) and drafts.logits is not None:
                force_ratio_test(logits, sequence)

    def record(self, spec: RoundSpec) -> None:
        """Takes note of the tokens just committed."""
        state, batch = self._state, self._state.batch[: spec.batch_size]
        state.kernels.count_tokens(batch, state.report, self._controls)
        paths = state.paths if spec.tree else None
        state.kernels.score_tokens(self.raw_logits(spec), batch, state.report, paths, self._controls, self.scores)

    def raw_logits(self, spec: RoundSpec) -> torch.Tensor:
        """The model's own, for the entries that ask for scores."""
        return _by_entry(self._raw, spec)

    def _process(self, spec: RoundSpec) -> None:
        state, controls, masks = self._state, self._controls, self._masks.shared
        kernels, history, runs, nodes = state.kernels, state.history, state.run_table, state.index(spec).nodes
        logits, batch = _by_entry(state.logits, spec), state.batch[: spec.batch_size]
        kernels.await_masks(history.lengths, batch, runs.slots[: len(batch)], runs.is_decoding, controls, masks)
        kernels.adjust_logits(logits, self.raw_logits(spec), history, batch, runs.is_decoding, nodes, controls, masks)
        kernels.ban_tokens(logits, history, batch, nodes, controls)


def _by_entry(logits: torch.Tensor, spec: RoundSpec) -> torch.Tensor:
    return logits[: spec.num_logits].view(spec.batch_size, spec.width, -1)
