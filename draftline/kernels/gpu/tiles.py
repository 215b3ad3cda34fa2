"""Tile shapes for matrix products. They decide speed alone: every choice gives the same bits."""

import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

import draftline_ops

TUNED_TILES = Path(__file__).with_name("tiles.json")
"""The fastest tile on an H100 by weight shape and row count, from `scripts/benchmarks/tune_tiles.py`."""
ROW_CLASSES = (16, 32, 64, 128, 256, 512, 2048)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def fitted(self, shared_bytes: int, major: int) -> "Tile":
        """With no more stages than a GPU of that shared memory and compute capability has room for."""
        buffers = shared_bytes // ((self.rows + self.columns) * self.depth * 2)
        # Where the tensor cores read registers rather than shared memory, the last stage needs no buffer.
        return self._replace(stages=min(self.stages, buffers + (major in (8, 12))))


def choose_tile(rows: int, weight: torch.Tensor) -> Tile:
    row_class = next((size for size in ROW_CLASSES if rows <= size), ROW_CLASSES[-1])
    return _choose(row_class, *weight.shape, weight.dtype, weight.device)


@cache
def _choose(row_class: int, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> Tile:
    if dtype == torch.float32 or device.type == "cpu":
        return Tile(16, 32, 32, 4, 2)

    def distance(name: str) -> float:
        tuned_columns, tuned_depth = map(int, name.split("x"))
        return 2 * abs(math.log(columns / tuned_columns)) + abs(math.log(depth / tuned_depth))

    tuned = json.loads(TUNED_TILES.read_text())
    tile = Tile(*tuned[min(tuned, key=distance)][str(row_class)])
    # Given a loop of one turn, the compiler would start the accumulator from whatever is added next.
    tile = tile._replace(depth=min(tile.depth, max(1 << (depth - 1).bit_length() - 1, 16)))
    properties = torch.cuda.get_device_properties(device)
    return tile.fitted(properties.shared_memory_per_block_optin, properties.major)  # type: ignore[attr-defined]


class WideTile(NamedTuple):
    """For the CUDA kernel in `ops/csrc/wide_product.cu`."""

    rows: int
    columns: int
    depth: int
    down: int
    across: int


_WIDE_COSTS = {256: 1.0, 128: 0.56}
"""By a tile's columns: the time that it takes on an H100."""


def choose_wide_tile(rows: int, weight: torch.Tensor) -> WideTile | None:
    """None where that kernel does not apply, or would leave too many processors idle."""
    return _choose_wide(-(-rows // 128), *weight.shape, weight.dtype, weight.device) if rows > 64 else None


@cache
def _choose_wide(row_tiles: int, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> WideTile | None:
    processors = _hopper_processors(columns, depth, dtype, device)
    if not processors or columns % 16 or 2 * row_tiles * math.ceil(columns / 128) < processors:
        return None

    def cost(width: int) -> float:
        return math.ceil(row_tiles * math.ceil(columns / width) / processors) * _WIDE_COSTS[width]

    return WideTile(128, min(_WIDE_COSTS, key=cost), 64, 1 if row_tiles % 2 else 2, 1)


def _hopper_processors(columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> int:
    """0 if the CUDA kernels cannot multiply such matrices on this device."""
    if device.type == "cpu" or dtype == torch.float32 or depth % 64 or columns % 2:
        return 0
    properties = torch.cuda.get_device_properties(device)
    if properties.major != 9:
        return 0
    draftline_ops.load_cuda_library()
    return properties.multi_processor_count


class ThinTile(NamedTuple):
    """For the CUDA kernel in `ops/csrc/thin_product.cu`."""

    warps: int
    depth: int
    stages: int


def choose_thin_tile(rows: int, weight: torch.Tensor) -> ThinTile | None:
    """None where that kernel does not apply."""
    return _choose_thin(rows, *weight.shape, weight.dtype, weight.device) if rows <= 32 else None


@cache
def _choose_thin(rows: int, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> ThinTile | None:
    processors = _hopper_processors(columns, depth, dtype, device)
    if not processors:
        return None
    warps = min(math.ceil(columns / 16 / processors), 4)
    # A small product takes half a processor's shared memory, so that the next can load its weights beside it.
    # A large one takes all: else two of its blocks may land on one processor, and finish late.
    is_large = columns * depth * dtype.itemsize > 2**24
    room = (220 if is_large else 110) * 1024
    lines = 16 * warps + max(1 << (rows - 1).bit_length(), 8)
    tile_depth = 256 if is_large or 3 * lines * 512 * dtype.itemsize > room else 512
    return ThinTile(warps, tile_depth, room // (lines * tile_depth * dtype.itemsize))
