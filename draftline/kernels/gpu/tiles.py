"""Tile shapes for matrix products. They decide speed alone: every choice gives the same bits."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_tile(rows: int, weight: torch.Tensor) -> Tile:
    return _choose(min(max(triton.next_power_of_2(rows), 16), 1024), *weight.shape, weight.dtype, weight.device)


@cache
def _choose(rows: int, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> Tile:
    if dtype == torch.float32 or device.type == "cpu":
        return Tile(16, 32, 32, 4, 2)
    properties = torch.cuda.get_device_properties(device)
    tile = _tuned_on_h100(rows, columns, properties.multi_processor_count)
    stage_bytes = (tile.rows + tile.columns) * tile.depth * dtype.itemsize
    return tile._replace(stages=min(tile.stages, properties.shared_memory_per_block_optin // stage_bytes))


def _tuned_on_h100(rows: int, columns: int, processors: int) -> Tile:
    """The largest tile that still gives nearly every processor a program."""
    if rows <= 32:
        tiles = [Tile(rows, 64, 128, 4, 4), Tile(rows, 32, 256, 4, 4), Tile(16, 16, 256, 2, 5)]
    elif rows <= 64:
        tiles = [Tile(64, 64, 128, 4, 4), Tile(64, 32, 128, 4, 5), Tile(32, 32, 256, 4, 4), Tile(16, 32, 256, 4, 4)]
    else:
        tiles = [Tile(128, 128, 64, 8, 4), Tile(64, 64, 128, 4, 4), Tile(64, 32, 128, 4, 5), Tile(32, 32, 256, 4, 4)]
    for tile in tiles:
        if triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns) >= 0.9 * processors:
            return tile
    return tiles[-1]
