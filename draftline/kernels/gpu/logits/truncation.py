"""Top-k and top-p without a sort: how far below a row's peak the last kept logit lies, its *reach*.

Both ask for the least reach within which the tokens weigh enough; for top-k each weighs 1. One pass leaves the
likeliest few hundred tokens in registers, which nearly always hold the answer. If it lies beyond them, each further
pass quarters its range until few tokens are in it, and those are collected in the same way. A flat row takes
about 7 passes, and thousands of ties at the boundary about 17.

Distances travel as the bits of their floats, which order as the floats do. One program of one shape handles
a row, so its float sums have one order.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(0x7F800000)
UNROLL = tl.constexpr(4)
"""Loads in flight for each lane."""


@triton.jit
def find_reach(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, V: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    zero, reach = tl.full((), 0, tl.int32), tl.full((), INFINITY, tl.int32)
    decay = tl.minimum(tl.maximum(1 / temperature, 1e-30), 1e30)  # Never zero times infinity.
    nearest, horizon, total = _collect(row, peak, None, decay, V, LANES)
    if (top_k > 0) & (top_k < V):
        reach = _least_reach(row, peak, nearest, horizon, reach, top_k.to(tl.float32), None, V, LANES)
    if top_p < 1:
        if reach < horizon:
            total = _weigh_held(nearest, reach, decay)
        elif reach < INFINITY:
            total = _weigh_row(row, peak, reach, zero, zero, decay, V, LANES)[0]
        # Even if all tokens lay beyond this, they would not weigh as much as top-p drops.
        bound = _bits(tl.log(V / ((1 - top_p) * total)) / decay)
        reach = _least_reach(row, peak, nearest, horizon, tl.minimum(reach, bound), top_p * total, decay, V, LANES)
    return reach.to(tl.float32, bitcast=True)


@triton.jit
def _least_reach(
    row: tl.tensor, peak: tl.tensor, nearest: tl.tuple, horizon: tl.tensor, high: tl.tensor,
    wanted: tl.tensor, decay: tl.tensor, V: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """At most `high`. The answer stays in [low, high]; `below` is the weight before that range, `through` with it."""
    low, high, below = _search_held(nearest, horizon, tl.full((), 0, tl.int32), high, 0.0, wanted, decay)
    through = tl.full((), float("inf"), tl.float32)
    while low < high:
        middle = low + (high - low) // 2
        near, far = low + (middle - low) // 2, middle + (high - middle) // 2
        to_near, to_middle, to_far = _weigh_row(row, peak, near, middle, far, decay, V, LANES)
        if to_near >= wanted:
            high, through = near, to_near
        elif to_middle >= wanted:
            low, high, below, through = near + 1, middle, to_near, to_middle
        elif to_far >= wanted:
            low, high, below, through = middle + 1, far, to_middle, to_far
        else:
            low, below = far + 1, to_far
        # With this few tokens in the range, a lane seldom gets more than it can hold.
        if (low < high) & (through - below <= LANES // 8 * _weight(high, decay)):
            held, limit, _ = _collect(row, peak, low, decay, V, LANES)
            low, high, below = _search_held(held, limit, low, high, below, wanted, decay)
    return high


@triton.jit
def _collect(
    row: tl.tensor, peak: tl.tensor, low: tl.tensor, decay: tl.tensor, V: tl.constexpr, LANES: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor, tl.tensor]:
    """Each lane's three least distances from `low` on, the horizon before which none is missing, and the row's weight.

    A lane sees every LANES-th token, so nothing crosses between threads until the pass ends.
    """
    first = tl.full((LANES,), INFINITY, tl.int32)
    second, third, fourth, total = first, first, first, tl.zeros((LANES,), tl.float32)
    for start in range(0, V, UNROLL * LANES):
        for part in tl.static_range(UNROLL):
            distance = _distances(row, peak, start + part * LANES, V, LANES)
            total += _weight(distance, decay)
            if low is not None:
                distance = tl.where(distance >= low, distance, INFINITY)
            first, distance = tl.minimum(first, distance), tl.maximum(first, distance)
            second, distance = tl.minimum(second, distance), tl.maximum(second, distance)
            third, distance = tl.minimum(third, distance), tl.maximum(third, distance)
            fourth = tl.minimum(fourth, distance)
    return (first, second, third), tl.min(fourth), tl.sum(total)


@triton.jit
def _search_held(
    held: tl.tuple, horizon: tl.tensor, low: tl.tensor, high: tl.tensor, below: tl.tensor,
    wanted: tl.tensor, decay: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Closes [low, high] on the answer if it is held, else moves `low` to the horizon. Returns them and `below`."""
    to_horizon = below + _weigh_held(held, horizon - 1, decay)
    if to_horizon < wanted:
        low = horizon
    else:
        # A bisection whose ends move on to the next token, so it takes about log2(tokens) steps.
        high = tl.minimum(high, horizon - 1)
        while low < high:
            middle = low + (high - low) // 2
            if below + _weigh_held(held, middle, decay) >= wanted:
                before = tl.zeros_like(held[0])
                for rank in tl.static_range(3):
                    before = tl.where(held[rank] <= middle, held[rank], before)
                high = tl.max(before)
            else:
                after = tl.full(held[0].shape, INFINITY, tl.int32)
                for rank in tl.static_range(3):
                    after = tl.where(held[2 - rank] > middle, held[2 - rank], after)
                low = tl.min(after)
    return low, high, to_horizon


@triton.jit
def _weigh_held(held: tl.tuple, reach: tl.tensor, decay: tl.tensor) -> tl.tensor:
    total = tl.zeros(held[0].shape, tl.float32)
    for rank in tl.static_range(3):
        total += tl.where(held[rank] <= reach, _weight(held[rank], decay), 0.0)
    return tl.sum(total)


@triton.jit
def _weigh_row(
    row: tl.tensor, peak: tl.tensor, near: tl.tensor, middle: tl.tensor, far: tl.tensor, decay: tl.tensor,
    V: tl.constexpr, LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The weight within each of three reaches."""
    to_near = tl.zeros((LANES,), tl.float32)
    to_middle, to_far = to_near, to_near
    for start in range(0, V, UNROLL * LANES):
        for part in tl.static_range(UNROLL):
            distance = _distances(row, peak, start + part * LANES, V, LANES)
            weight = _weight(distance, decay)
            to_near = tl.where(distance <= near, to_near + weight, to_near)
            to_middle = tl.where(distance <= middle, to_middle + weight, to_middle)
            to_far = tl.where(distance <= far, to_far + weight, to_far)
    return tl.sum(to_near), tl.sum(to_middle), tl.sum(to_far)


@triton.jit
def _distances(row: tl.tensor, peak: tl.tensor, start: tl.tensor, V: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, LANES)
    return _bits(peak - tl.load(row + columns, columns < V, float("-inf")))


@triton.jit
def _bits(distance: tl.tensor) -> tl.tensor:
    """Without the sign, which -0 and NaN may have."""
    return tl.abs(distance).to(tl.int32, bitcast=True)


@triton.jit
def _weight(distance: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """A token's probability over the likeliest's; with no decay, 1."""
    return 1.0 if decay is None else tl.exp2(distance.to(tl.float32, bitcast=True) * (-1.4426950408889634 * decay))
