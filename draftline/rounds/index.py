"""The index tensors that follow from a round's spec."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from draftline.kernels.records import RowIndex, Runs, TreeRows, upload
from draftline.rounds.spec import RoundSpec
from draftline_ops.tree import DraftTree

T = TypeVar("T")
Offsets = Sequence[int] | np.ndarray


class RoundIndex:
    """Offsets count from a sequence's length, so its newest token is at -1 and its first draft at 0."""

    def __init__(self, spec: RoundSpec, tree: DraftTree | None, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._made: dict[Hashable, Any] = {}
        self.ancestors = ancestor_table(tree.parents if tree and spec.tree else range(-1, spec.drafts - 1))
        """[width, depth + 1]: each verified node's path from the newest token, padded with the node."""
        self.depths = (self.ancestors[:, 1:] != self.ancestors[:, :-1]).sum(axis=1)
        self.chunk_offsets = [np.arange(-length, 0) - remaining for length, remaining in spec.chunks]
        self.lengths = [chunk.length for chunk in spec.chunks] + [spec.width] * spec.decoding
        self.starts = np.cumsum([0, *self.lengths])

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keeps a stage's own constants for as long as this index, and so any graph that uses them."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, key: Hashable, make: Callable[[], Any]) -> torch.Tensor:
        return self.once(key, lambda: upload(make(), self.device))

    def row_index(
        self, offsets: Sequence[Offsets], logical: Sequence[Offsets] | None = None, first: int = 0
    ) -> RowIndex:
        """One list of offsets for each sequence from number `first` on."""
        sequences = np.repeat(np.arange(first, first + len(offsets)), [len(part) for part in offsets])
        columns = [sequences, np.concatenate(offsets), np.concatenate(logical or offsets)]
        padded = np.pad(np.stack(columns), [(0, 0), (0, -len(sequences) % 4)])  # Keeps each one aligned.
        return RowIndex(*upload(padded, self.device)[:, : len(sequences)])

    def drafting_index(self, offsets: Offsets, logical: Offsets | None = None) -> RowIndex:
        """The same offsets for every sequence whose prompt has been read."""
        first = self.spec.unfinished
        count = self.spec.batch_size - first
        logical = offsets if logical is None else logical
        key = ("drafting", tuple(offsets), tuple(logical))
        return self.once(key, lambda: self.row_index([offsets] * count, [logical] * count, first))

    def runs(self, lengths: Sequence[int]) -> Runs:
        return self.once(("runs", *lengths), lambda: Runs(list(lengths), self.device))

    @cached_property
    def chain_rows(self) -> RowIndex:
        """The target's rows, were every sequence's a chain."""
        return self.row_index(self.chunk_offsets + [np.arange(-1, self.spec.drafts)] * self.spec.decoding)

    @cached_property
    def rows(self) -> RowIndex:
        if not self.spec.tree:
            return self.chain_rows
        stored, logical = (
            [offsets] * self.spec.decoding for offsets in (np.arange(-1, self.spec.drafts), self.depths - 1)
        )
        return self.row_index(self.chunk_offsets + stored, self.chunk_offsets + logical)

    @cached_property
    def target_runs(self) -> Runs:
        if not self.spec.tree:
            return self.runs(self.lengths)
        contexts = len(self.spec.chunks)
        return self.runs(self.lengths[:contexts] + [1] * (self.spec.decoding * self.spec.width))

    @cached_property
    def tree_rows(self) -> TreeRows | None:
        if not self.spec.tree:
            return None
        nodes = np.pad(np.tile(np.arange(self.spec.width), self.spec.decoding), (self.spec.num_prefill_tokens, 0))
        return TreeRows(*(upload(table, self.device) for table in (nodes, self.depths, self.ancestors)))

    @cached_property
    def logit_rows(self) -> torch.Tensor | None:
        """None if every row has logits."""
        contexts = len(self.spec.chunks)
        rows = np.concatenate(
            [self.starts[1 : contexts + 1] - 1, np.arange(self.spec.num_prefill_tokens, self.spec.num_tokens)]
        )
        return upload(rows, self.device) if contexts else None

    @cached_property
    def choices(self) -> RowIndex:
        """For each row of logits, where the token chosen from it will stand."""
        after_chunks = [np.array([-chunk.remaining]) for chunk in self.spec.chunks]
        return self.row_index(after_chunks + [self.depths] * self.spec.decoding)

    @cached_property
    def drafts(self) -> RowIndex:
        return self.row_index([np.arange(self.spec.drafts)] * self.spec.decoding, first=len(self.spec.chunks))

    def newest_rows(self, report: torch.Tensor, ends: np.ndarray) -> torch.Tensor:
        """The row of each drafting sequence's last accepted token, in a pass whose runs end at `ends`."""
        spec = self.spec
        rejected = np.pad(np.full(spec.decoding, spec.drafts), (len(spec.chunks), 0))
        base = self.constant(("newest", *ends), lambda: (ends - rejected - 2)[spec.unfinished :])
        return base + report[spec.unfinished : spec.batch_size, 0]


def ancestor_table(parents: Sequence[int]) -> np.ndarray:
    """Node 0 is the root, and node n + 1 hangs from node `parents[n]` + 1."""
    paths = [[0]]
    for node, parent in enumerate(parents, start=1):
        paths.append([*paths[parent + 1], node])
    return np.array([path + path[-1:] * (len(paths[-1]) - len(path)) for path in paths])
