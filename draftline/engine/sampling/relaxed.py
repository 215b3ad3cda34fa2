"""Relaxed acceptance: a draft stands if the target finds it likely enough. It changes answers."""

import numpy as np
import torch

import draftline_ops
from draftline.config.decoding import RelaxedSettings
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape

_NO_TOKEN = -2


class RelaxedAcceptance:
    def __init__(self, board: Board, settings: RelaxedSettings) -> None:
        self._board, self._delta = board, settings.delta
        self._top_k = min(settings.top_k, board.spec.vocab_size)
        self._markers = [_NO_TOKEN if token is None else token for token in (settings.begin_token, settings.end_token)]
        self._deltas = torch.zeros(len(board.tokens), device=board.device)

    def admit(self, sequence: Sequence) -> None:
        ids, (begin, end) = sequence.request.prompt.ids, self._markers
        markers = ids[np.isin(ids, self._markers)]
        is_open = begin == _NO_TOKEN or (len(markers) and markers[-1] != end)
        self._deltas[sequence.slot].fill_(self._delta if is_open else 0)

    def accept(
        self, shape: Shape, logits: torch.Tensor, drafts: torch.Tensor, accepted: torch.Tensor, counts: torch.Tensor
    ) -> None:
        """Revises the strict verdict on the sequences whose prompts have been read."""
        board, contexts = self._board, len(shape.chunks)
        slots = board.batch[shape.unfinished : shape.batch_size]
        scores = logits[contexts:].view(shape.generating, shape.width, logits.shape[1])
        best, ids = scores.topk(self._top_k)
        ids[:, :, 0] = scores.argmax(dim=2)  # Among equals, the one that plain decoding takes.
        # Banned tokens never pass, and a sampling request keeps its distribution.
        is_sampling = board.sampling.temperature[board.batch[contexts : shape.batch_size], None, None] > 0
        is_barred = best.isinf() | is_sampling
        is_barred[:, :, 0] = False
        probabilities = (best - scores.logsumexp(dim=2, keepdim=True)).exp().masked_fill(is_barred, -2)
        draftline_ops.accept_relaxed(
            slots, probabilities, ids, drafts.view(shape.generating, shape.drafts), self._deltas, counts, accepted,
            shape.drafts, len(slots), contexts - shape.unfinished, self._top_k, self._delta, *self._markers,
        )  # fmt: skip
