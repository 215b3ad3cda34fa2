"""The index tensors that follow from a round's batch size and drafts."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from draftline.kernels.records import Nodes, RowIndex, Runs, upload

T = TypeVar("T")
Offsets = Sequence[int] | np.ndarray


class Memo:
    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keeps what a stage derives from this object for as long as the object, and so any graph that uses it."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


class RoundIndex(Memo):
    """Offsets count from a sequence's length, so its newest token is at -1 and its first draft at 0."""

    def __init__(self, batch: torch.Tensor, parents: Sequence[int], trees: Nodes | None = None) -> None:
        """`batch` has each entry's slot, and `parents` the draft before each draft. If the slots have `trees` of their
        own, only the number of drafts counts."""
        super().__init__()
        self._batch, self.device = batch, batch.device
        self._parents, self._trees, self._depths = parents, trees, _depths_of(parents)

    def constant(self, key: Hashable, make: Callable[[], Any]) -> torch.Tensor:
        return self.once(key, lambda: upload(make(), self.device))

    def drafting_index(self, offsets: Offsets, logical: Offsets | None = None) -> RowIndex:
        """The same offsets for every entry."""
        logical, count = offsets if logical is None else logical, len(self._batch)

        def make() -> RowIndex:
            columns = np.arange(count).repeat(len(offsets)), np.tile(offsets, count), np.tile(logical, count)
            return RowIndex(self._batch, *(upload(column, self.device) for column in columns))

        return self.once(("drafting", tuple(offsets), tuple(logical)), make)

    def runs(self, lengths: Sequence[int]) -> Runs:
        return self.once(("runs", *lengths), lambda: Runs(list(lengths), self.device))

    @cached_property
    def nodes(self) -> Nodes:
        return self._trees or nodes_of(self._parents, self.device)

    @property
    def choices(self) -> RowIndex:
        """For each row of logits, where the token chosen from it will stand."""
        index = self.drafting_index(self._depths)
        if not self._trees:
            return index
        depths = self._trees.first_depths(self._batch, len(self._depths))
        return index._replace(offsets=depths, logical_offsets=depths)

    @property
    def drafts(self) -> RowIndex:
        return self.drafting_index(np.arange(len(self._depths) - 1))


def nodes_of(parents: Sequence[int], device: torch.device) -> Nodes:
    return Nodes(upload(_depths_of(parents), device), upload(ancestor_table(parents), device))


def _depths_of(parents: Sequence[int]) -> np.ndarray:
    return np.count_nonzero(np.diff(ancestor_table(parents)), axis=1)


def ancestor_table(parents: Sequence[int]) -> np.ndarray:
    """Node 0 is the root, and node n + 1 hangs from node `parents[n]` + 1."""
    paths = [[0]]
    for node, parent in enumerate(parents, start=1):
        paths.append([*paths[parent + 1], node])
    steps = max(map(len, paths))
    return np.array([path + path[-1:] * (steps - len(path)) for path in paths])
