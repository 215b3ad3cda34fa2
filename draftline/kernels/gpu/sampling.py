"""Top-k, top-p and Gumbel noise without a sort. Each row has programs of its own, of one fixed shape."""

import torch
import triton
import triton.language as tl

from draftline.kernels import noise
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import SamplingState

GOLDEN = tl.constexpr(noise.GOLDEN)
FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)
BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
INFINITY_BITS = tl.constexpr(0x7F800000)


def perturb(
    logits: torch.Tensor,
    state: SamplingState,
    slots: torch.Tensor,
    positions: torch.Tensor,
    token_ids: torch.Tensor | None = None,
) -> None:
    count, vocab = logits.shape
    bounds = logits.new_empty(count, 2)
    options = launch_options(logits.device)
    block = min(triton.next_power_of_2(vocab), 16384)
    _find_bounds[(count,)](logits, slots, *state[:3], bounds, vocab, block, num_warps=32, **options)
    _add_noise[(count, triton.cdiv(vocab, 1024))](
        logits, slots, positions, token_ids, state.temperature, state.noise_key, bounds, vocab, 1024, **options
    )


@triton.jit
def _weight_within(
    row: tl.tensor, peak: tl.tensor, reach: tl.tensor, decay: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Over logits at most `reach` below the peak, sums exp(-distance * decay); with no decay, counts them."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        distance = peak - tl.load(row + columns, columns < V, float("-inf"))
        total += tl.where(distance <= reach, 1.0 if decay is None else tl.exp(-distance * decay), 0.0)
    return tl.sum(total)


@triton.jit
def _least_reach(
    row: tl.tensor, peak: tl.tensor, wanted: tl.tensor, decay: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Bisects on the bits of the reach, which order as positive floats do."""
    low, high = tl.full((), 0, tl.int32), tl.full((), INFINITY_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        enough = _weight_within(row, peak, middle.to(tl.float32, bitcast=True), decay, V, BLOCK) >= wanted
        low, high = tl.where(enough, low, middle + 1), tl.where(enough, middle, high)
    return low.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _find_bounds(
    logits: tl.tensor, slots: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    bounds: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * V
    wait_for_inputs(OVERLAP)
    slot = tl.load(slots + index)
    temperature, top_k, top_p = tl.load(temperatures + slot), tl.load(top_ks + slot), tl.load(top_ps + slot)
    if temperature > 0:
        peak, reach = float("-inf"), float("inf")
        for start in range(0, V, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            peak = tl.maximum(peak, tl.max(tl.load(row + columns, columns < V, float("-inf"))))
        if (top_k > 0) & (top_k < V):
            reach = _least_reach(row, peak, top_k.to(tl.float32), None, V, BLOCK)
        if top_p < 1:
            wanted = top_p * _weight_within(row, peak, reach, 1 / temperature, V, BLOCK)
            reach = _least_reach(row, peak, wanted, 1 / temperature, V, BLOCK)
        tl.store(bounds + 2 * index, peak)
        tl.store(bounds + 2 * index + 1, reach)


@triton.jit
def _absorb(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    state += (counter + 1).to(tl.uint64) * GOLDEN
    state = (state ^ (state >> 30)) * FIRST_MULTIPLIER
    state = (state ^ (state >> 27)) * SECOND_MULTIPLIER
    return state ^ (state >> 31)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _add_noise(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, token_ids: tl.tensor, temperatures: tl.tensor,
    noise_keys: tl.tensor, bounds: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    index, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = logits + index.to(tl.int64) * V + columns
    wait_for_inputs(OVERLAP)
    slot = tl.load(slots + index)
    temperature = tl.load(temperatures + slot)
    if temperature > 0:
        ids = columns if token_ids is None else tl.load(token_ids + columns, columns < V, 0)
        key = tl.load(noise_keys + slot).to(tl.uint64, bitcast=True)
        bits = _absorb(_absorb(key, tl.load(positions + index)), ids)
        uniform = tl.minimum(((bits >> 11).to(tl.float32) + 0.5) * 2.0**-53, BELOW_ONE)
        # -log(1 - u), by its series where 1 - u would lose u's digits.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
        gumbel = -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))
        distance = tl.load(bounds + 2 * index) - tl.load(cells, columns < V, 0.0)
        kept = distance <= tl.load(bounds + 2 * index + 1)
        tl.store(cells, tl.where(kept, gumbel - distance / temperature, float("-inf")), columns < V)
