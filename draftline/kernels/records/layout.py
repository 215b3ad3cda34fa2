"""Where a pass's rows stand in their sequences."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from draftline.kernels.adapters import Adapters
from draftline.kernels.records.caches import Recurrence


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Copies host values to `device` without waiting for the work queued there."""
    tensor = (values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))).to(dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


@dataclass(eq=False)
class Runs:
    """Cuts the rows of a pass into runs that each belong to one sequence. Within one, positions ascend."""

    lengths: list[int]
    device: torch.device
    _tile_starts: dict[int, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.longest, self.most_runs = max(self.lengths), len(self.lengths)
        self.starts: list[int] = np.cumsum([0, *self.lengths]).tolist()

    def tile_starts(self, tile_rows: int) -> torch.Tensor:
        """First rows of the pieces of at most `tile_rows`, then the row count."""
        if tile_rows not in self._tile_starts:
            bounds = zip(self.starts, self.starts[1:], strict=False)
            starts = [row for start, end in bounds for row in range(start, end, tile_rows)]
            self._tile_starts[tile_rows] = upload([*starts, self.starts[-1]], self.device)
        return self._tile_starts[tile_rows]

    def whole_starts(self) -> torch.Tensor:
        """First rows of the runs, then the row count."""
        return self.tile_starts(2**30)

    def cuts_now(self, tile_rows: int) -> bool:
        """Whether `tile_starts` would queue kernels, whose result the next one may not read early."""
        return False


class PackedRuns(Runs):
    """Runs whose lengths only the device knows. They count as one long run, and spare tiles are empty."""

    def __init__(self, within: torch.Tensor, most_runs: int) -> None:
        """`within` is each row's place in its run."""
        super().__init__([len(within)], within.device)
        self._within, self.most_runs = within, most_runs

    def tile_starts(self, tile_rows: int) -> torch.Tensor:
        if self.cuts_now(tile_rows):
            most_tiles = min(self.longest // tile_rows + self.most_runs, self.longest)
            begun = (self._within % tile_rows == 0).cumsum(0, dtype=torch.int32)
            tiles = torch.arange(most_tiles + 1, dtype=torch.int32, device=self.device)
            self._tile_starts[tile_rows] = torch.searchsorted(begun, tiles, right=True, out_int32=True)
        return self._tile_starts[tile_rows]

    def cuts_now(self, tile_rows: int) -> bool:
        return tile_rows not in self._tile_starts


class SharedRuns(Runs):
    """Runs of at most `longest` rows, whose `starts` only the device knows."""

    def __init__(self, starts: torch.Tensor, longest: int) -> None:
        super().__init__([longest] * (len(starts) - 1), starts.device)
        self._starts = starts

    def tile_starts(self, tile_rows: int) -> torch.Tensor:
        if self.cuts_now(tile_rows):  # Spare tiles are empty.
            cuts = torch.arange(0, self.longest, tile_rows, dtype=torch.int32, device=self.device)
            starts = torch.minimum(self._starts[:-1, None] + cuts, self._starts[1:, None])
            self._tile_starts[tile_rows] = torch.cat([starts.flatten(), self._starts[-1:]])
        return self._tile_starts.get(tile_rows, self._starts)

    def cuts_now(self, tile_rows: int) -> bool:
        return tile_rows < self.longest and tile_rows not in self._tile_starts


class Nodes(NamedTuple):
    """What a sequence verifies in a round: its newest token, then its drafts, as a chain or a tree."""

    depths: torch.Tensor
    ancestors: torch.Tensor
    """[nodes, depth + 1]: the path from the root, padded with the node itself."""
    per_slot: int = 0
    """If not 0, each slot has a tree of its own, in so many rows of both tables."""

    def of(self, slot: int) -> "Nodes":
        own = slice(slot * self.per_slot, (slot + 1) * self.per_slot)
        return Nodes(self.depths[own], self.ancestors[own]) if self.per_slot else self

    def first_depths(self, slots: torch.Tensor, width: int) -> torch.Tensor:
        """Of so many nodes of each slot's own tree in turn."""
        return self.depths.view(-1, self.per_slot)[:, :width].index_select(0, slots).flatten()


class TreeRows(NamedTuple):
    """Node n is stored n places after its root, and attends as if it stood at its depth."""

    nodes: torch.Tensor
    """[N]: 0 for a root or a prompt row. A tree's nodes are in order, in one run or several."""
    depths: torch.Tensor
    ancestors: torch.Tensor
    per_slot: int = 0

    def of(self, slot: int) -> Nodes:
        return Nodes(self.depths, self.ancestors, self.per_slot).of(slot)


class Rows(NamedTuple):
    """int32 [N] each."""

    slots: torch.Tensor
    positions: torch.Tensor
    """Where the row is cached. A row at a negative position is padding: it touches no sequence's entries."""
    rope_rows: torch.Tensor
    ids: torch.Tensor


class RowIndex(NamedTuple):
    """Rows relative to their sequences, so that one index serves every round of a spec."""

    slots: torch.Tensor
    """By entry. The others are int32 [N]."""
    entries: torch.Tensor
    offsets: torch.Tensor
    """From the sequence's length to where the row is cached."""
    logical_offsets: torch.Tensor
    """The same, to where it stands in the text. They differ for tree nodes alone."""


class Layout(NamedTuple):
    rows: Rows
    runs: Runs
    rope_table: torch.Tensor
    """float32 [positions, head size]: cosine and sine in turn."""
    block_table: torch.Tensor
    """[slots, blocks]. Block 0 belongs to nobody."""
    tree: TreeRows | None = None
    visible: torch.Tensor | None = None
    """uint8 [slots, positions]: keys marked 0 are passed over."""
    memo: dict[Hashable, Any] | None = None
    """Starts empty. The first layer notes there what attention works out from the rest, for the others."""
    recurrence: Recurrence | None = None
    adapters: Adapters | None = None
    window: int | None = None
    """A row sees no key that stands so many places or more before it, and those need not be in the cache."""
    last_keys: torch.Tensor | None = None
    """int32 [N]: how far each row sees, if some see past themselves. Within a run they never descend."""
    sliding_blocks: torch.Tensor | None = None
    sliding_rope: torch.Tensor | None = None
    """These two stand in for `block_table` and `rope_table` in a model's sliding layers, if those have their own."""

    def within(self, window: int) -> "Layout":
        """For a sliding layer."""
        return self._replace(
            window=window,
            block_table=self.block_table if self.sliding_blocks is None else self.sliding_blocks,
            rope_table=self.rope_table if self.sliding_rope is None else self.sliding_rope,
        )
