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
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class Sampler:
    """For one round."""

    def __init__(self, state: BatchState, spec: RoundSpec) -> None:
        self._state, self._spec, self._index = state, spec, state.index(spec)
        self._choices = state.locate(self._index.choices)

    def apply(self, sequences: dict[int, Sequence]) -> None:
        """`sequences` by their places in the round."""
        state = self._state
        rows = {sequence: self._spec.logits_of(place) for place, sequence in sequences.items()}
        for sequence, own in rows.items():
            if not sequence.constants:
                sequence.constants["bias"] = fixed_bias(sequence.request, state.config.vocab_size, state.device)
                sequence.constants["bad words"] = BadWords.of(sequence.request, state.device)
            if (bias := sequence.constants["bias"]) is not None:
                state.logits[own] += bias
        self._penalise([(s, row) for s, own in rows.items() if s.request.penalties.active for row in _each(own)])
        self._forbid_early_ends(
            [(s, row) for s, own in rows.items() if len(s.tokens) < s.request.min_tokens for row in _each(own)]
        )
        for sequence, own in rows.items():
            if words := sequence.constants["bad words"]:
                words.ban(state.logits[own], self._text_before(list(_each(own)), words.beginnings.shape[1]))
            if sequence.guide:
                self._mask(
                    own, sequence.guide.allowed(self._index.ancestors[: own.stop - own.start], self._index.depths)
                )
            if (drafts := sequence.request.client_drafts) and drafts.logits is not None:
                force_ratio_test(state.logits[own], sequence)

    def _penalise(self, entries: list[tuple[Sequence, int]]) -> None:
        if not entries:
            return
        state, rows = self._state, [row for _, row in entries]
        settings = [sequence.request.penalties for sequence, _ in entries]
        starts = [0 if sequence.request.penalties.include_prompt else sequence.prompt_length for sequence, _ in entries]
        longest = max(s.prompt_length + len(s.tokens) - start for (s, _), start in zip(entries, starts, strict=True))
        text = self._text_before(rows, longest + state.config.overrun, upload(starts, state.device)[:, None])
        penalties = upload([(p.repetition, p.presence, p.frequency) for p in settings], state.device, torch.float32)
        penalise_rows(state.logits, upload(rows, state.device), text, penalties)

    def _forbid_early_ends(self, entries: list[tuple[Sequence, int]]) -> None:
        table = [(row, end, s.prompt_length + s.request.min_tokens) for s, row in entries for end in s.end_ids]
        if table:
            rows, ends, earliest = upload(table, self._state.device).T
            self._state.logits[rows, ends] += torch.where(self._choices.positions[rows] < earliest, -torch.inf, 0.0)

    def _mask(self, rows: slice, allowed: np.ndarray) -> None:
        state = self._state
        bits = upload(allowed, state.device)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=state.device)
        state.logits[rows].masked_fill_((bits & 1).flatten(1)[:, : state.config.vocab_size] == 0, -torch.inf)

    def _text_before(self, rows: list[int], count: int, start: torch.Tensor | int = 0) -> torch.Tensor:
        """The `count` tokens before each row's choice, with -1 for those before position `start`."""
        state, spec = self._state, self._spec
        picked = upload(rows, state.device)
        slots = self._choices.slots[picked, None]
        stored = positions = self._choices.positions[picked, None] - torch.arange(count, 0, -1, device=state.device)
        if tree := self._index.tree_rows:
            roots = state.history.lengths[slots] - 1
            nodes = (picked[:, None] - len(spec.chunks)).clamp(min=0) % spec.width
            stored = torch.where(
                positions > roots, roots + tree.ancestors[nodes, (positions - roots).clamp(min=0)], positions
            )
        return torch.where(positions >= start, state.tokens[slots, stored.clamp(min=0)], -1)


def _each(rows: slice) -> range:
    return range(rows.start, rows.stop)
