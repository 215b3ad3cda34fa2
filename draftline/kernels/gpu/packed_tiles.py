"""Which kernel and tile multiply by a packed weight. Like the others, they decide speed alone."""

import math
from functools import cache
from typing import NamedTuple

import torch

from draftline.kernels.gpu.tiles import Tile, hopper_processors
from draftline.kernels.packing import LINE_BITS
from draftline.kernels.records import Linear

_EXPANDED_FROM = 640
"""With so many rows, a dense copy and the dense kernel take less time than the packed kernel."""
_RING_BYTES = 226 * 1024


class PackedTile(NamedTuple):
    """For the CUDA kernels in `ops/csrc/packed_*.cu`."""

    rows: int
    warps: int
    depth: int
    stages: int


def is_worth_expanding(rows: torch.Tensor, layer: Linear) -> bool:
    return len(rows) >= _EXPANDED_FROM and rows.is_cuda and rows.element_size() == 2 and rows.shape[1] % 64 == 0


def choose_cuda_tile(rows: torch.Tensor, layer: Linear) -> PackedTile | None:
    """None where that kernel does not apply."""
    processors = _processors(rows, layer, layer.outputs)
    return packed_tile(-(-len(rows) // 8) * 8, layer.outputs, layer.bits, processors) if processors else None


def _processors(rows: torch.Tensor, layer: Linear, columns: int) -> int:
    if not layer.packing or columns % 16 or (layer.bits, layer.packing.group) == (8, 32):
        return 0
    return hopper_processors(columns, layer.packing.inputs, rows.dtype, rows.device)


@cache
def packed_tile(rows: int, columns: int, bits: int, processors: int) -> PackedTile:
    shapes = [(size, warps) for size in (8, 16, 32, 64, 128) for warps in range(1, 9) if size < 2 * rows]
    tile_rows, warps = min(shapes, key=lambda shape: _cycles(shape[0], shape[1], rows, columns, bits, processors))
    turns = math.ceil(_tiles(tile_rows, warps, rows, columns) / processors)
    while turns > 1 and warps > 1 and _tiles(tile_rows, warps - 1, rows, columns) <= turns * processors:
        warps -= 1  # More processors take part, in as many turns.
    return filled(tile_rows, warps, bits, _RING_BYTES)  # Else two blocks may land on one processor, and finish late.


def filled(rows: int, warps: int, bits: int, ring_bytes: int) -> PackedTile:
    """In three stages or more, as deep as may be. A stage has room for the scales of the smallest groups."""
    for_each_input = 2 * (warps * bits + rows) + (warps / 4 if bits == 8 else 2 * warps)
    depth = next((depth for depth in (1024, 512, 256) if 3 * depth * for_each_input <= ring_bytes), LINE_BITS // bits)
    return PackedTile(rows, warps, depth, max(int(ring_bytes // (depth * for_each_input + 1024)), 2))


def _tiles(tile_rows: int, warps: int, rows: int, columns: int) -> int:
    return math.ceil(rows / tile_rows) * math.ceil(columns / 16 / warps)


def _cycles(tile_rows: int, warps: int, rows: int, columns: int, bits: int, processors: int) -> float:
    """For 16 of the depth: a soft maximum of what a processor, L2 and memory allow. Fitted on Hopper."""
    tiles, per_scheduler = _tiles(tile_rows, warps, rows, columns), math.ceil(warps / 4)
    if tile_rows <= 16:
        each = (27 if warps <= 2 else 18 + 13 * per_scheduler) + tile_rows / 2 * per_scheduler
    else:
        each = max(20 + 22 * per_scheduler, 18 + tile_rows / 2 * per_scheduler)
    from_cache = tiles * 32 * (warps * bits + min(rows, tile_rows)) / processors / 45
    limits = math.ceil(tiles / processors) * each, from_cache, 2 * columns * bits / processors / 13
    return sum(limit**4 for limit in limits) ** 0.25


def choose_triton_tile(rows: float, columns: int, layer: Linear) -> Tile:
    """For a stack, `rows` are those of the mean matrix, and `columns` those of all that have any."""
    assert layer.packing
    if layer.packing.scales.dtype == torch.float32 or layer.weight.is_cpu:
        return Tile(16, 32, 32, 4, 2)
    if rows <= 12:
        tile = Tile(16, 64 if columns >= 2**14 else 32, 128, 4, 4)
    else:
        tile = (
            Tile(32, 64, 128, 4, 3)
            if rows <= 32
            else Tile(64, 128, 64, 4, 3)
            if rows <= 64
            else Tile(128, 128, 64, 8, 3)
        )
    return tile._replace(depth=min(tile.depth, max(1 << (layer.packing.inputs - 1).bit_length() - 1, 32)))
