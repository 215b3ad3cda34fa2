"""Applies each request's decoding controls to its own rows of a round's logits.

A row is judged by the text before it, drafts included, so speculation changes nothing. That text is read
on the device: a controlled request never makes the host wait for a round.
"""

import numpy as np
import torch

from draftline.engine.sampling.logits_processors import BadWords, fixed_bias, penalise_rows
from draftline.engine.sampling.ratio_test import force_ratio_test
from draftline.engine.sequence import Sequence
from draftline.kernels.records import upload
from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape


class Controls:
    """For one round."""

    def __init__(self, board: Board, shape: Shape) -> None:
        self._board, self._shape, self._index = board, shape, board.index(shape)
        self._choices = board.locate(self._index.choices)

    def apply(self, sequences: dict[int, Sequence]) -> None:
        """`sequences` by their places in the round."""
        board = self._board
        rows = {sequence: self._shape.logits_of(place) for place, sequence in sequences.items()}
        for sequence, own in rows.items():
            if not sequence.constants:
                sequence.constants["bias"] = fixed_bias(sequence.request, board.spec.vocab_size, board.device)
                sequence.constants["bad words"] = BadWords.of(sequence.request, board.device)
            if (bias := sequence.constants["bias"]) is not None:
                board.logits[own] += bias
        self._penalise([(s, row) for s, own in rows.items() if s.request.penalties.active for row in _each(own)])
        self._forbid_early_ends(
            [(s, row) for s, own in rows.items() if len(s.tokens) < s.request.min_tokens for row in _each(own)]
        )
        for sequence, own in rows.items():
            if words := sequence.constants["bad words"]:
                words.ban(board.logits[own], self._text_before(list(_each(own)), words.beginnings.shape[1]))
            if sequence.guide:
                self._mask(
                    own, sequence.guide.allowed(self._index.ancestors[: own.stop - own.start], self._index.depths)
                )
            if (drafts := sequence.request.client_drafts) and drafts.logits is not None:
                force_ratio_test(board.logits[own], sequence)

    def _penalise(self, entries: list[tuple[Sequence, int]]) -> None:
        if not entries:
            return
        board, rows = self._board, [row for _, row in entries]
        settings = [sequence.request.penalties for sequence, _ in entries]
        starts = [0 if sequence.request.penalties.include_prompt else sequence.prompt_length for sequence, _ in entries]
        longest = max(s.prompt_length + len(s.tokens) - start for (s, _), start in zip(entries, starts, strict=True))
        text = self._text_before(rows, longest + board.spec.overrun, upload(starts, board.device)[:, None])
        penalties = upload([(p.repetition, p.presence, p.frequency) for p in settings], board.device, torch.float32)
        penalise_rows(board.logits, upload(rows, board.device), text, penalties)

    def _forbid_early_ends(self, entries: list[tuple[Sequence, int]]) -> None:
        table = [(row, end, s.prompt_length + s.request.min_tokens) for s, row in entries for end in s.end_ids]
        if table:
            rows, ends, earliest = upload(table, self._board.device).T
            self._board.logits[rows, ends] += torch.where(self._choices.positions[rows] < earliest, -torch.inf, 0.0)

    def _mask(self, rows: slice, allowed: np.ndarray) -> None:
        board = self._board
        bits = upload(allowed, board.device)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=board.device)
        board.logits[rows].masked_fill_((bits & 1).flatten(1)[:, : board.spec.vocab_size] == 0, -torch.inf)

    def _text_before(self, rows: list[int], count: int, start: torch.Tensor | int = 0) -> torch.Tensor:
        """The `count` tokens before each row's choice, with -1 for those before position `start`."""
        board, shape = self._board, self._shape
        picked = upload(rows, board.device)
        slots = self._choices.slots[picked, None]
        stored = positions = self._choices.positions[picked, None] - torch.arange(count, 0, -1, device=board.device)
        if tree := self._index.tree_rows:
            roots = board.history.lengths[slots] - 1
            nodes = (picked[:, None] - len(shape.chunks)).clamp(min=0) % shape.width
            stored = torch.where(
                positions > roots, roots + tree.ancestors[nodes, (positions - roots).clamp(min=0)], positions
            )
        return torch.where(positions >= start, board.tokens[slots, stored.clamp(min=0)], -1)


def _each(rows: slice) -> range:
    return range(rows.start, rows.stop)
