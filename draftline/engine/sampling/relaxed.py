"""Relaxed acceptance: a draft stands if the target finds it likely enough. It changes answers."""

import numpy as np
import torch

import draftline_ops
from draftline.config.decoding import RelaxedSettings
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec

_NO_TOKEN = -2


class RelaxedAcceptance:
    def __init__(self, state: BatchState, settings: RelaxedSettings) -> None:
        self._state, self._delta = state, settings.delta
        self._top_k = min(settings.top_k, state.config.vocab_size)
        self._markers = [_NO_TOKEN if token is None else token for token in (settings.begin_token, settings.end_token)]
        self._deltas = torch.zeros(len(state.tokens), device=state.device)

    def admit(self, sequence: Sequence) -> None:
        ids, (begin, end) = sequence.prefill_ids, self._markers
        markers = ids[np.isin(ids, self._markers)]
        is_open = begin == _NO_TOKEN or (len(markers) and markers[-1] != end)
        self._deltas[sequence.slot].fill_(self._delta if is_open else 0)

    def accept(
        self, spec: RoundSpec, logits: torch.Tensor, drafts: torch.Tensor, accepted: torch.Tensor, counts: torch.Tensor
    ) -> None:
        """Revises the strict verdict."""
        state, count = self._state, spec.batch_size
        slots, scores = state.batch[:count], logits.view(count, spec.width, -1)
        best, ids = scores.topk(self._top_k)
        ids[:, :, 0] = scores.argmax(dim=2)  # Among equals, the one that plain decoding takes.
        # Banned tokens never pass, and a sampling request keeps its distribution.
        is_sampling = state.sampling.temperature[slots, None, None] > 0
        is_barred = best.isinf() | is_sampling
        is_barred[:, :, 0] = False
        probabilities = (best - scores.logsumexp(dim=2, keepdim=True)).exp().masked_fill(is_barred, -2)
        draftline_ops.accept_relaxed(
            slots, probabilities, ids, drafts.view(count, spec.drafts), self._deltas, counts, accepted,
            spec.drafts, count, 0, self._top_k, self._delta, *self._markers,
        )  # fmt: skip
