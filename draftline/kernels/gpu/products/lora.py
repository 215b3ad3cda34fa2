"""What LoRA adapters add to a product, in two launches however many adapters and modules there are.

With few rows both are all latency, so each program loads once and multiplies once. They let the next kernel start at
once: the product then fetches its weights while they run. On Hopper, `ops/csrc/lora.cu` does the same in less room. Its
bits differ, so the choice between the two never depends on the rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels import adapters as shared
from draftline.kernels.adapters import Adapters, Origins
from draftline.kernels.gpu.launch import launch_options
from draftline.kernels.gpu.products.tiles import hopper_processors
from draftline.kernels.gpu.rows import inverse_rms
from draftline.kernels.records import Stream

STEP = tl.constexpr(shared.RANK_STEP)
MOST_MODULES = tl.constexpr(shared.MOST_MODULES)
SUM_UNIT = tl.constexpr(2.0**32)
"""Ax is summed in fixed point, which holds sums to 2e9."""
SEGMENT = 256
"""Inputs that one accumulator sums. Unlike a tile, this decides bits."""


class LoraTile(NamedTuple):
    shrink_warps: int
    columns: int
    expand_warps: int


def choose_tile(height: int, outputs: int) -> LoraTile:
    return LoraTile(2, 256 if outputs > 8192 else 128, 4) if height <= 16 else LoraTile(4, 128, 4)


@triton.jit
def _wait(OVERLAP: tl.constexpr) -> None:
    """As `wait_for_inputs`. It stands in a loop, after the loads of weights, and is free from the second time on."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit(do_not_specialize=["first_module", "modules"])
def _shrink(
    x: tl.tensor, weights: tl.tensor, tile_rows: tl.tensor, places: tl.tensor, first_module: tl.tensor, sums: tl.tensor,
    next_sums: tl.tensor, modules: tl.tensor, width: tl.tensor, K: tl.constexpr, BM: tl.constexpr,
    BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one segment's share of one module's Ax to `sums`."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    segment, module, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, ranks = tl.load(tile_rows + tile * BM + tl.arange(0, BM))[:, None], tl.arange(0, STEP)
    place = places + (tile * modules + first_module + module) * 2
    a, steps = weights + tl.load(place).to(tl.int64) * STEP + ranks[:, None] * K, tl.load(place + 1)
    if tl.load(tile_rows + tile * BM) < 0:
        return
    features = (segment * BK + tl.arange(0, BK))[None, :]
    for step in tl.range(steps, num_stages=1):
        right = tl.load(a + step * STEP * K + features, features < K, 0.0)
        _wait(OVERLAP)
        left = tl.load(x + rows * K + features, (rows >= 0) & (features < K), 0.0)
        part = (tl.dot(right, left.T, input_precision="ieee").T * SUM_UNIT).to(tl.int64)
        cells = rows * width + (step * MOST_MODULES + module) * STEP + ranks[None, :]
        tl.atomic_add(sums + cells, part, rows >= 0, sem="relaxed")
    _wait(OVERLAP)
    programs = tl.num_programs(0) * tl.num_programs(1)
    for start in range((segment * tl.num_programs(1) + module) * STEP, width, programs * STEP):
        tl.store(next_sums + rows * width + start + ranks[None, :], 0, rows >= 0)


@triton.jit(do_not_specialize=["first_module", "modules"])
def _expand(
    sums: tl.tensor, squares: tl.tensor, eps: tl.tensor, weights: tl.tensor, tile_rows: tl.tensor, places: tl.tensor,
    first_module: tl.tensor, sources: tl.tensor, out: tl.tensor, modules: tl.tensor, width: tl.tensor,
    JOINED: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One product takes all the modules' Ax side by side. Each output meets the others' with zeros."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    columns, tile = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1)
    rows, ranks = tl.load(tile_rows + tile * BM + tl.arange(0, BM))[:, None], tl.arange(0, JOINED * STEP)[None, :]
    source = tl.load(sources + columns, columns < N, 0)
    if tl.load(tile_rows + tile * BM) < 0:
        return
    module = source % MOST_MODULES
    place = places + (tile * modules + first_module + module) * 2
    steps = tl.load(place + 1)
    b = weights + (tl.load(place).to(tl.int64) + steps * (K + source // MOST_MODULES)) * STEP
    total = tl.full((BN, BM), -(2**31), tl.int32).to(tl.float32, bitcast=True)  # A literal -0.0 loses its sign.
    for step in tl.range(tl.max(steps), num_stages=1):
        is_own = (ranks // STEP == module[:, None]) & (step < steps[:, None])
        right = tl.load(b[:, None] + step * STEP + ranks % STEP, is_own, 0.0)
        _wait(OVERLAP)
        left = tl.load(sums + rows * width + step * MOST_MODULES * STEP + ranks, rows >= 0, 0).to(tl.float32)
        if squares is not None:
            left *= inverse_rms(tl.load(squares + rows, rows >= 0, 0), eps, K)
        total = tl.dot(right, (left * (1 / SUM_UNIT)).to(right.dtype).T, total, input_precision="ieee")
    _wait(OVERLAP)
    tl.store(out + rows.to(tl.int64) * N + columns[None, :], total.T, (rows >= 0) & (columns < N)[None, :])


def lora_addend(inputs: Stream | torch.Tensor, origins: Origins, adapters: Adapters) -> torch.Tensor:
    x, squares, eps = (inputs.values, inputs.squares, inputs.eps) if isinstance(inputs, Stream) else (inputs, None, 0.0)
    (tiles, height), (count, depth), outputs = adapters.tile_rows.shape, x.shape, len(origins.sources)
    sums, next_sums = adapters.sums
    adapters.sums.reverse()
    pool = adapters.weights, adapters.tile_rows, adapters.places, origins.first_module
    addend = x.new_empty(count, outputs, dtype=torch.float32)
    if outputs % 4 == 0 and hopper_processors(outputs, depth, x.dtype, x.device):
        torch.ops.draftline.lora_addend.default(
            x, squares, eps, *pool, origins.modules, origins.sources, sums, next_sums, addend
        )
        return addend
    sizes, tile = (adapters.places.shape[1], sums.shape[1]), choose_tile(height, outputs)
    _shrink[(triton.cdiv(depth, SEGMENT), origins.modules, tiles)](
        x, *pool, sums, next_sums, *sizes, depth, height, SEGMENT,
        num_warps=tile.shrink_warps, **launch_options(x.device),
    )  # fmt: skip
    _expand[(triton.cdiv(outputs, tile.columns), tiles)](
        sums, squares, eps, *pool, origins.sources, addend, *sizes, triton.next_power_of_2(origins.modules),
        outputs, depth, height, tile.columns, num_warps=tile.expand_warps, **launch_options(x.device),
    )  # fmt: skip
    return addend
