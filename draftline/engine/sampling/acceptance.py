"""Decides which drafts stand, and appends the result to each sequence in the batch state."""

import torch

import draftline_ops
from draftline.engine.sampling.relaxed import RelaxedAcceptance
from draftline.engine.sampling.sampler import Sampler
from draftline.engine.sampling.windows import Windows
from draftline.engine.sequence import Sequence
from draftline.kernels.trees import Verdicts
from draftline.rounds.batch_state import OVERFLOWED, BatchState
from draftline.rounds.spec import RoundSpec


class Acceptor:
    """A prefill that ends is judged like any other entry: it has no drafts, so it gets one token."""

    def __init__(
        self, state: BatchState, sampler: Sampler, relaxed: RelaxedAcceptance | None, windows: Windows | None
    ) -> None:
        self._state, self._sampler, self._relaxed, self._windows = state, sampler, relaxed, windows
        self._chosen = torch.zeros(len(state.logits), dtype=torch.int32, device=state.device)
        """The target's own token for each row of logits."""

    def admit(self, sequence: Sequence) -> None:
        if self._relaxed:
            self._relaxed.admit(sequence)
        if self._windows:
            self._windows.admit(sequence)

    def accept(self, spec: RoundSpec) -> None:
        if not (spec.tree or self._windows):  # Only they look at the round's tokens, and need a graph for each count.
            spec = spec._replace(packed_tokens=0, budget=0)
        self._state.graphs.run("accept", spec, self._accept)

    def _accept(self, spec: RoundSpec) -> None:
        state, count = self._state, spec.batch_size
        logits = state.logits[: spec.num_logits]
        is_sound = logits.amax(dim=1).view(count, -1) < torch.inf if state.config.may_overflow else None
        self._sampler.sample(spec)
        drafts = state.locate(state.index(spec).drafts).ids if spec.drafts else self._chosen[:0]
        accepted, counts = draftline_ops.accept_greedy(
            logits, drafts, self._chosen, spec.drafts, count, 0, logits.shape[1]
        )
        if spec.tree:
            self._follow_trees(spec, drafts.view(count, -1), accepted, counts)
        if self._relaxed and not spec.strict:
            self._relaxed.accept(spec, logits, drafts, accepted, counts)
        if self._windows and spec.proposals:
            self._windows.advance(spec, accepted, counts)
        skipped = state.skipped if spec.proposals is None else None
        offered = (spec.proposals or 0) if spec.is_shaped else spec.drafts  # A dynamic tree counts by position.
        state.kernels.commit(state.history, state.batch[:count], accepted, counts, offered, state.report, skipped)
        if spec.controlled:
            self._sampler.record(spec)
        if is_sound is not None:  # By token, since a rejected draft's overflow must fail nothing.
            paths = state.paths[:count, : state.config.tree_depth + 1]
            by_token = is_sound.gather(1, paths.long()) if spec.tree else is_sound
            state.report[:count, 2 : 2 + by_token.shape[1]].masked_fill_(~by_token, OVERFLOWED)

    def _follow_trees(
        self, spec: RoundSpec, drafts: torch.Tensor, accepted: torch.Tensor, counts: torch.Tensor
    ) -> None:
        """Replaces the chain verdict with the deepest node whose whole path the target would have chosen."""
        state, count, steps = self._state, spec.batch_size, self._state.config.tree_depth + 1
        chosen, nodes = self._chosen[: spec.num_logits].view(count, spec.width), state.index(spec).nodes
        sliding_table = state.sliding_table if state.config.window else None
        places = state.packing(spec).logit_tokens, state.block_table, sliding_table
        verdicts = Verdicts(accepted, counts, state.paths, state.report[:, 2 + steps], state.moves)
        state.kernels.follow_trees(drafts, chosen, nodes, state.batch[:count], state.history.lengths, *places, verdicts)
        state.kernels.move_rows(state.features[None], state.moves[0, :count])
