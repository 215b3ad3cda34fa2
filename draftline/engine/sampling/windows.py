"""Vanilla MTP's windows: each sequence's latest tokens, beside the target's rows for them."""

import torch

import draftline_ops
from draftline.engine.sequence import Sequence
from draftline.kernels.records import upload
from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape


class Windows:
    def __init__(self, board: Board, length: int) -> None:
        self._board, self._length = board, length
        self._hidden = board.features.new_zeros(len(board.tokens), length, board.features.shape[1])
        self._ids = board.tokens.new_zeros(len(board.tokens), length)
        addresses = [[window.data_ptr() for window in windows] for windows in (self._hidden, self._ids)]
        self._addresses = upload(addresses, board.device, torch.int64)

    def admit(self, sequence: Sequence) -> None:
        self._hidden[sequence.slot].zero_()
        self._ids[sequence.slot].zero_()

    def advance(self, shape: Shape, accepted: torch.Tensor, counts: torch.Tensor) -> None:
        """Slides the windows, and leaves the drafter's inputs in `drafter_ids` and `features`."""
        board, index = self._board, self._board.index(shape)
        if shape.unfinished:  # What follows an unfinished prompt is its next token, not the target's guess.
            accepted[: shape.unfinished, 0] = board.locate(index.choices).ids[: shape.unfinished]
        ids, features = board.locate(index.rows).ids, board.features[: shape.rows]
        lengths = index.constant("lengths", lambda: index.lengths)
        slots = board.batch[: shape.batch_size]
        addresses = self._addresses[0][slots], self._addresses[1][slots]
        sizes = self._length, shape.batch_size, len(shape.chunks), features.shape[1]
        next_ids, hidden = torch.empty_like(ids), torch.empty_like(features)
        draftline_ops.update_windows(ids, lengths, features, *addresses, counts, *sizes)
        draftline_ops.prepare_drafter_inputs(
            ids, lengths, *addresses, features, accepted, counts, next_ids, hidden, *sizes
        )

        # A generating sequence's first row stays, with the token that follows it, ahead of its window.
        prompts, windows = shape.context_rows, slice(shape.context_rows, shape.rows - shape.generating)
        board.drafter_ids[:prompts] = next_ids[:prompts]
        if shape.generating:
            generating_ids = board.drafter_ids[prompts : shape.rows].view(shape.generating, shape.width)
            generating_ids[:, 0] = accepted[len(shape.chunks) :, 0]
            generating_ids[:, 1:] = next_ids[windows].view(shape.generating, -1)
            features[prompts:].unflatten(0, generating_ids.shape)[:, 1:] = hidden[windows].unflatten(
                0, (shape.generating, -1)
            )
