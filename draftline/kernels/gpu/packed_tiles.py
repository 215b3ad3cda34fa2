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
    """For the CUDA kernel in `ops/csrc/packed_product.cu`."""

    rows: int
    warps: int
    depth: int
    stages: int


def is_worth_expanding(rows: torch.Tensor, layer: Linear) -> bool:
    return len(rows) >= _EXPANDED_FROM and rows.is_cuda and rows.element_size() == 2 and rows.shape[1] % 64 == 0


def choose_cuda_tile(rows: torch.Tensor, layer: Linear) -> PackedTile | None:
    """None where that kernel does not apply."""
    assert layer.packing
    _, bits, group, depth = layer.packing
    processors = hopper_processors(layer.outputs, depth, rows.dtype, rows.device)
    if not processors or layer.outputs % 16 or (bits, group) == (8, 32):
        return None
    return packed_tile(-(-len(rows) // 8) * 8, layer.outputs, bits, processors)


@cache
def packed_tile(rows: int, columns: int, bits: int, processors: int) -> PackedTile:
    fewest = min(1 << (rows - 1).bit_length(), 128)
    tiles = (filled(tile_rows, warps, bits) for tile_rows in {fewest, min(fewest, 64)} for warps in range(1, 9))
    return min(tiles, key=lambda tile: _cycles(tile.rows, tile.warps, rows, columns, bits, processors))


def filled(rows: int, warps: int, bits: int) -> PackedTile:
    """A block takes all shared memory, as in the thin kernel, in three stages or more."""
    most = _RING_BYTES // 3 // (2 * warps * bits + warps + 2 * rows)
    return PackedTile(rows, warps, max(min(1 << most.bit_length() - 1, 1024), LINE_BITS // bits), 16)


def _cycles(tile_rows: int, warps: int, rows: int, columns: int, bits: int, processors: int) -> float:
    """For 16 of the depth: a soft maximum of what unpacking, the tensor cores, L2 and memory allow."""
    tiles, warpgroups = math.ceil(rows / tile_rows) * math.ceil(columns / 16 / warps), math.ceil(warps / 4)
    unpacking = 25 if tile_rows <= 16 and warps <= 2 else 25 + 10 * warpgroups
    fetched = 32 * (warps * bits + min(rows, tile_rows) * (rows > 8))
    each = max(unpacking, warpgroups * tile_rows / 2, fetched / 45)
    limits = (
        math.ceil(tiles / processors) * each,
        tiles * fetched / processors / 24,
        2 * columns * bits / processors / 13,
    )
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
