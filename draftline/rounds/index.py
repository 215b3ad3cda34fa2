"""The index tensors that follow from a round's shape."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from draftline.kernels.records import RowIndex, Runs, TreeRows, upload
from draftline.rounds.spec import Shape
from draftline_ops.tree import DraftTree

T = TypeVar("T")
Offsets = Sequence[int] | np.ndarray


class RoundIndex:
    """Offsets count from a sequence's length, so its newest token is at -1 and its first draft at 0."""

    def __init__(self, shape: Shape, tree: DraftTree | None, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._made: dict[Hashable, Any] = {}
        self.ancestors = ancestor_table(tree.parents if tree and shape.tree else range(-1, shape.drafts - 1))
        """[width, depth + 1]: each verified node's path from the newest token, padded with the node."""
        self.depths = (self.ancestors[:, 1:] != self.ancestors[:, :-1]).sum(axis=1)
        self.chunk_offsets = [np.arange(-length, 0) - remaining for length, remaining in shape.chunks]
        self.lengths = [chunk.length for chunk in shape.chunks] + [shape.width] * shape.generating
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
        first = self.shape.unfinished
        count = self.shape.batch_size - first
        logical = offsets if logical is None else logical
        key = ("drafting", tuple(offsets), tuple(logical))
        return self.once(key, lambda: self.row_index([offsets] * count, [logical] * count, first))

    def runs(self, lengths: Sequence[int]) -> Runs:
        return self.once(("runs", *lengths), lambda: Runs(list(lengths), self.device))

    @cached_property
    def chain_rows(self) -> RowIndex:
        """The target's rows, were every sequence's a chain."""
        return self.row_index(self.chunk_offsets + [np.arange(-1, self.shape.drafts)] * self.shape.generating)

    @cached_property
    def rows(self) -> RowIndex:
        if not self.shape.tree:
            return self.chain_rows
        stored, logical = (
            [offsets] * self.shape.generating for offsets in (np.arange(-1, self.shape.drafts), self.depths - 1)
        )
        return self.row_index(self.chunk_offsets + stored, self.chunk_offsets + logical)

    @cached_property
    def target_runs(self) -> Runs:
        if not self.shape.tree:
            return self.runs(self.lengths)
        contexts = len(self.shape.chunks)
        return self.runs(self.lengths[:contexts] + [1] * (self.shape.generating * self.shape.width))

    @cached_property
    def tree_rows(self) -> TreeRows | None:
        if not self.shape.tree:
            return None
        nodes = np.pad(np.tile(np.arange(self.shape.width), self.shape.generating), (self.shape.context_rows, 0))
        return TreeRows(*(upload(table, self.device) for table in (nodes, self.depths, self.ancestors)))

    @cached_property
    def logit_rows(self) -> torch.Tensor | None:
        """None if every row has logits."""
        contexts = len(self.shape.chunks)
        rows = np.concatenate([self.starts[1 : contexts + 1] - 1, np.arange(self.shape.context_rows, self.shape.rows)])
        return upload(rows, self.device) if contexts else None

    @cached_property
    def choices(self) -> RowIndex:
        """For each row of logits, where the token chosen from it will stand."""
        after_chunks = [np.array([-chunk.remaining]) for chunk in self.shape.chunks]
        return self.row_index(after_chunks + [self.depths] * self.shape.generating)

    @cached_property
    def drafts(self) -> RowIndex:
        return self.row_index([np.arange(self.shape.drafts)] * self.shape.generating, first=len(self.shape.chunks))

    def newest_rows(self, report: torch.Tensor, ends: np.ndarray) -> torch.Tensor:
        """The row of each drafting sequence's last accepted token, in a pass whose runs end at `ends`."""
        shape = self.shape
        rejected = np.pad(np.full(shape.generating, shape.drafts), (len(shape.chunks), 0))
        base = self.constant(("newest", *ends), lambda: (ends - rejected - 2)[shape.unfinished :])
        return base + report[shape.unfinished : shape.batch_size, 0]


def ancestor_table(parents: Sequence[int]) -> np.ndarray:
    """Node 0 is the root, and node n + 1 hangs from node `parents[n]` + 1."""
    paths = [[0]]
    for node, parent in enumerate(parents, start=1):
        paths.append([*paths[parent + 1], node])
    return np.array([path + path[-1:] * (len(paths[-1]) - len(path)) for path in paths])
