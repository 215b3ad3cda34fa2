"""The arguments that both sets of LoRA kernels share."""

from typing import NamedTuple

import torch

RANK_STEP = 16
"""Ranks are padded with zeros to a multiple of this. Places in the pool count in it too."""
MOST_MODULES = 4
"""That one product may join."""


class Origins(NamedTuple):
    """Where a product's outputs were in the checkpoint, before its modules were joined and reordered."""

    first_module: int
    modules: int
    """How many. Their numbers are consecutive."""
    sources: torch.Tensor
    """int32 [outputs]: the output's number in its module * `MOST_MODULES` + the module's among these."""


class Adapters(NamedTuple):
    """Which rows of a pass take which adapter. Rows are sorted into tiles that each have one, or none."""

    weights: torch.Tensor
    """The pool, flat. For each module it has A as [rank, inputs], then B as [outputs, rank], scaled."""
    tile_rows: torch.Tensor
    """int32 [tiles, rows]. -1 fills a tile up."""
    places: torch.Tensor
    """int32 [tiles, modules, 2]: where A starts, and the rank, which is 0 where there is nothing to add."""
    sums: list[torch.Tensor]
    """For the GPU: two of int64 [N, rank steps * `MOST_MODULES` * `RANK_STEP`], which products take in turn. The
    first is zeros."""


def group_rows(numbers: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, rank_steps: int) -> Adapters:
    """`numbers` has each row's index into `places`. No size here depends on their values, so a graph can hold it."""
    count, groups, device = len(numbers), len(places), numbers.device
    height = 8 if count <= 64 else 16 if count <= 512 else 32 if count <= 2048 else 64
    members = numbers == torch.arange(groups, dtype=numbers.dtype, device=device)[:, None]
    seen = members.cumsum(1)
    room = (seen[:, -1:] + (height - 1)) // height * height
    cells = (seen + (room.cumsum(0) - room - 1)).gather(0, numbers[None].long())[0]
    tile_rows = numbers.new_full((min(count // height + groups, count), height), -1)
    tile_rows.view(-1).scatter_(0, cells, torch.arange(count, dtype=numbers.dtype, device=device))
    sums = cells.new_zeros(2, count, rank_steps * MOST_MODULES * RANK_STEP)
    return Adapters(weights, tile_rows, places[numbers[tile_rows[:, 0]]], list(sums))
