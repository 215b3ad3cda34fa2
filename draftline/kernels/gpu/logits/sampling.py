"""Sampling as an argmax, in three launches: each tile's best logit, each row's bounds, then the noise.

A program looks at up to 32 rows at once and visits those that sample, so greedy rows cost no programs of their own.
"""

import torch
import triton
import triton.language as tl

from draftline.kernels import noise
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.gpu.logits.truncation import find_reach
from draftline.kernels.records import SamplingState

GOLDEN = tl.constexpr(noise.GOLDEN)
FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)
BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
TILE = tl.constexpr(1024)
ROWS = tl.constexpr(32)

_LANES = 4096
_PROCESSORS = 132
"""An H100's. Grids are cut to what runs at once, which decides speed alone."""


def perturb(
    logits: torch.Tensor,
    state: SamplingState,
    slots: torch.Tensor,
    positions: torch.Tensor,
    token_ids: torch.Tensor | None = None,
) -> None:
    count, vocab = logits.shape
    tiles = triton.cdiv(vocab, TILE.value)
    tops, bounds = logits.new_empty(count, tiles), logits.new_empty(count, 2)
    shared, options = (logits, count, slots, state.temperature, tops), launch_options(logits.device)

    def programs(room: int) -> int:
        return max(min(count, room), triton.cdiv(count, ROWS.value))

    by_tile = programs(8 * _PROCESSORS // tiles), tiles
    _find_tops[by_tile](*shared, vocab, **options)
    _find_bounds[(programs(_PROCESSORS),)](
        *shared, bounds, state.top_k, state.top_p, state.min_p, vocab, triton.next_power_of_2(tiles), _LANES,
        num_warps=16, **options,
    )  # fmt: skip
    _add_noise[by_tile](*shared, bounds, positions, token_ids, state.noise_key, vocab, **options)


@triton.jit
def _sampling_rows(count: tl.tensor, slots: tl.tensor, temperatures: tl.tensor) -> tl.tensor:
    """The program's rows, with `count` for a greedy one. A request's rows are neighbours, so programs take turns."""
    rows = tl.program_id(0) + tl.num_programs(0) * tl.arange(0, ROWS)
    live = rows < count
    return tl.where(tl.load(temperatures + tl.load(slots + rows, live, 0), live, 0.0) > 0, rows, count)


@triton.jit
def _next_row(rows: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(rows > index, rows, count))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots"])
def _find_tops(
    logits: tl.tensor, count: tl.tensor, slots: tl.tensor, temperatures: tl.tensor, tops: tl.tensor, V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    # The next two kernels start only after this wait, so they may read the slots and settings before their own.
    wait_for_inputs(OVERLAP)
    rows = _sampling_rows(count, slots, temperatures)
    index = tl.min(rows)
    while index < count:
        top = tl.max(tl.load(logits + index.to(tl.int64) * V + columns, columns < V, float("-inf")))
        tl.store(tops + index * tl.num_programs(1) + tl.program_id(1), top)
        index = _next_row(rows, index, count)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots"])
def _find_bounds(
    logits: tl.tensor, count: tl.tensor, slots: tl.tensor, temperatures: tl.tensor, tops: tl.tensor,
    bounds: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, V: tl.constexpr,
    BLOCK_TILES: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each row's peak, and how far below it a logit is still kept."""
    tiles, tile_count = tl.arange(0, BLOCK_TILES), (V + TILE - 1) // TILE
    rows = _sampling_rows(count, slots, temperatures)
    index = tl.min(rows)
    wait_for_inputs(OVERLAP)
    while index < count:
        slot = tl.load(slots + index)
        row_tops = tl.load(tops + index * tile_count + tiles, tiles < tile_count, float("-inf"))
        temperature, top_k, top_p = tl.load(temperatures + slot), tl.load(top_ks + slot), tl.load(top_ps + slot)
        peak, reach = tl.max(row_tops), float("inf")
        if ((top_k > 0) & (top_k < V)) | (top_p < 1):
            reach = find_reach(logits + index.to(tl.int64) * V, peak, temperature, top_k, top_p, V, LANES)
        min_p = tl.load(min_ps + slot)
        if min_p > 0:
            reach = tl.minimum(reach, -tl.log(min_p) * temperature)
        tl.store(bounds + 2 * index, peak)
        tl.store(bounds + 2 * index + 1, reach)
        index = _next_row(rows, index, count)


@triton.jit
def _absorb(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    state += (counter + 1).to(tl.uint64) * GOLDEN
    state = (state ^ (state >> 30)) * FIRST_MULTIPLIER
    state = (state ^ (state >> 27)) * SECOND_MULTIPLIER
    return state ^ (state >> 31)


@triton.jit
def gumbel(key: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = _absorb(_absorb(key.to(tl.uint64, bitcast=True), position), ids)
    uniform = tl.minimum(((bits >> 11).to(tl.float32) + 0.5) * 2.0**-53, BELOW_ONE)
    # -log(1 - u), by its series where 1 - u would lose u's digits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["slots", "positions"])
def _add_noise(
    logits: tl.tensor, count: tl.tensor, slots: tl.tensor, temperatures: tl.tensor, tops: tl.tensor,
    bounds: tl.tensor, positions: tl.tensor, token_ids: tl.tensor, noise_keys: tl.tensor, V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    rows = _sampling_rows(count, slots, temperatures)
    index = tl.min(rows)
    wait_for_inputs(OVERLAP)
    while index < count:
        cells = logits + index.to(tl.int64) * V + columns
        slot, position = tl.load(slots + index), tl.load(positions + index)
        peak, reach = tl.load(bounds + 2 * index), tl.load(bounds + 2 * index + 1)
        top = tl.load(tops + index * tl.num_programs(1) + tl.program_id(1))
        temperature, key = tl.load(temperatures + slot), tl.load(noise_keys + slot)
        scores = tl.full((TILE,), float("-inf"), tl.float32)
        if (top > float("-inf")) & (peak - top <= reach):  # After truncation or a guide, most tiles need no noise.
            distance = peak - tl.load(cells, columns < V, 0.0)
            ids = columns if token_ids is None else tl.load(token_ids + columns, columns < V, 0)
            scores = tl.where(distance <= reach, gumbel(key, position, ids) - distance / temperature, scores)
        tl.store(cells, scores, columns < V)
        index = _next_row(rows, index, count)
