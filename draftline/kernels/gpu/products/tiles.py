"""Tile shapes for matrix products. They decide speed alone: every choice gives the same bits."""

import json
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from draftline.kernels.gpu.launch import cuda_kernel_processors

TUNED_TILES = Path(__file__).with_name("tiles.json")
"""The fastest tile on an H100 by weight shape and row count, from `scripts/benchmarks/tune_tiles.py`."""
ROW_CLASSES = (16, 32, 64, 128, 256, 512, 2048)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def within(self, depth: int, least: int = 16) -> "Tile":
        """Takes two turns or more. Given one, the compiler would start the accumulator from whatever is added next."""
        return self._replace(depth=min(self.depth, max(1 << (depth - 1).bit_length() - 1, least)))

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
    return fitted_to(device, tile.within(depth))


def fitted_to(device: torch.device, tile: Tile) -> Tile:
    properties = torch.cuda.get_device_properties(device)
    return tile.fitted(properties.shared_memory_per_block_optin, properties.major)  # type: ignore[attr-defined]


_LARGE_BYTES = 2**24
"""A smaller weight takes less time to read than to wait for."""
_RING_BYTES = 226 * 1024
_RESIDENT_BYTES = 192 * 1024


def hopper_processors(columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> int:
    """0 if the CUDA kernels cannot multiply such matrices on this device."""
    return 0 if dtype == torch.float32 or depth % 64 or columns % 2 else cuda_kernel_processors(device)


def _stages(lines: int, depth: int) -> int:
    return _RING_BYTES // (2 * lines * depth)


def _round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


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
    processors = hopper_processors(columns, depth, dtype, device)
    return thin_tile(rows, columns, depth, processors) if processors else None


def thin_tile(rows: int, columns: int, depth: int, processors: int) -> ThinTile:
    def lines(warps: int) -> int:
        return 16 * warps + max(1 << (rows - 1).bit_length(), 8)

    fewest = math.ceil(columns / 16 / processors)
    if 2 * columns * depth <= _LARGE_BYTES:
        # All its weights wait in shared memory, in few blocks that leave processors to the products after it.
        half = _round_up(depth / 2, 64)
        for warps in range(4, fewest - 1, -1):
            if 2 * lines(warps) * 2 * half <= _RESIDENT_BYTES:
                return ThinTile(warps, half, 2)
        fewest = max(fewest, 2)
    # A block takes all shared memory: else two may land on one processor, and finish late.
    warps = fewest if fewest <= 4 else min((4, 3), key=lambda warps: _round_up(fewest, warps))
    tile_depth = 512 if _stages(lines(warps), 512) >= 3 else 256
    return ThinTile(warps, tile_depth, _stages(lines(warps), tile_depth))


class WideTile(NamedTuple):
    """For the CUDA kernel in `ops/csrc/wide_product.cu`."""

    rows: int
    columns: int
    depth: int
    down: int
    """2 if blocks work in pairs that share their weights, else 1."""
    across: int
    """2 if they work in pairs that share their rows, else 1."""


def choose_wide_tile(rows: int, weight: torch.Tensor) -> WideTile | None:
    """None where that kernel does not apply, or is slower than OpenAI Triton's."""
    return _choose_wide(_round_up(rows, 8), *weight.shape, weight.dtype, weight.device)


@cache
def _choose_wide(rows: int, columns: int, depth: int, dtype: torch.dtype, device: torch.device) -> WideTile | None:
    processors = hopper_processors(columns, depth, dtype, device)
    if not processors or columns % 16:
        return None
    # Its blocks fill a processor, so they cannot start beside the kernel before. A short product misses that.
    if 2 * columns * depth <= _LARGE_BYTES and rows < 512 and 2 * rows * columns < processors * 128 * 128:
        return None
    return min(wide_tiles(rows), key=lambda tile: _wide_microseconds(tile, rows, columns, depth, processors))


def wide_tiles(rows: int) -> Iterator[WideTile]:
    """Those worth trying. They share the rows out evenly."""
    fewest, fewest_tall = math.ceil(rows / 128), math.ceil(rows / 192)
    for count in sorted({fewest_tall, fewest, _round_up(fewest, 2), math.ceil(rows / 64)}):
        tile_rows = _round_up(rows / count, 8)
        for columns in range(32, 257 if tile_rows <= 128 else 193, 16):
            depth = next(depth for depth in (256, 128, 64) if _stages(tile_rows + columns, depth) >= 4)
            for down, across in [(1, 1), (1, 2)] + [(2, 1)] * (count % 2 == 0):
                yield WideTile(tile_rows, columns, depth, down, across)


def _wide_microseconds(tile: WideTile, rows: int, columns: int, depth: int, processors: int) -> float:
    """A soft maximum of three limits, plus the epilogues. The factors are fitted to timings on Hopper."""
    groups = math.ceil(rows / tile.rows / tile.down) * math.ceil(columns / tile.columns / tile.across)
    turns, steps = math.ceil(groups / (processors // (tile.down * tile.across))), depth / 64
    consumers = math.ceil(tile.rows / 64)
    arithmetic = 0.0012 * consumers * max(tile.columns, 32 + tile.columns / 2) + 7.8 / tile.depth / consumers
    arithmetic += 0.000066 * (tile.rows + tile.columns)
    # A line that many blocks read singly costs less than one that is fetched for a pair.
    x_lines = tile.rows * tile.down * (1 if tile.across == 2 else 0.39)
    weight_lines = tile.columns * tile.across * (1 if tile.down == 2 else 0.85)
    from_cache, from_memory = 0.0019 * groups * (x_lines + weight_lines) / processors, 0.0041 * columns / processors
    epilogues = 1.15 * turns + 0.0048 * tile.rows * tile.columns / 128 * (0.27 + 0.73 * turns) + 0.5 * (consumers == 3)
    return steps * ((turns * arithmetic) ** 4 + from_cache**4 + from_memory**4) ** 0.25 + epilogues
