"""A mixture of experts in five kernels, none of which needs the host.

A pair is one row's choice of one expert, numbered `row * top_k + rank`. Pairs are grouped by expert, so that rows share
a read of its weights. Each pair's output is stored apart, and a row adds its own in the order of their ranks: its bits
do not depend on the company that it had.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.expert_tiles import choose_expert_tile
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.gpu.product import pairs, product
from draftline.kernels.gpu.projections import linear_of_stream
from draftline.kernels.gpu.rows import empty_stream, fixed_point_squares, narrow
from draftline.kernels.records import Experts, Norm, Stream

LEAST = tl.constexpr(-3e38)


class Routing(NamedTuple):
    sizes: torch.Tensor
    """int32 [E]: how many pairs each expert has."""
    members: torch.Tensor
    """int32 [E, N]: those pairs."""
    scores: torch.Tensor
    """float32 [N, top_k]: each pair's logit."""


def add_experts(stream: Stream, experts: Experts, next_norm: Norm | None) -> Stream:
    logits = linear_of_stream(stream, experts.router)
    routing = route(logits, experts.top_k)
    activated = _multiply(stream.values, experts.gate_up.weight, routing, stream)
    outputs = _multiply(activated, experts.down.weight, routing)
    (count, width), expert_count = stream.residual.shape, experts.router.outputs
    assert stream.zeros is not None
    out = empty_stream(count, width, outputs.dtype, stream.zeros, next_norm)
    block = min(triton.next_power_of_2(width), 256 if count <= 32 else 1024)
    _combine[(count, -(-width // block))](
        outputs, routing.scores, None if experts.renormalises else logits, stream.residual,
        next_norm and next_norm.gain, out.residual, out.values, stream.zeros, out.zeros,
        expert_count, triton.next_power_of_2(expert_count), experts.top_k, width, block,
        **launch_options(outputs.device),
    )  # fmt: skip
    return out


def route(logits: torch.Tensor, top_k: int) -> Routing:
    count, experts = logits.shape
    sizes, members = (logits.new_empty(shape, dtype=torch.int32) for shape in ((experts,), (experts, count)))
    routing = Routing(sizes, members, logits.new_empty(count, top_k))
    block = triton.next_power_of_2(experts)
    rows, warps = (8, 4) if count <= 8 else (max(8192 // block, 8), 8)
    _route[(experts,)](
        logits, count, *routing, experts, block, top_k, rows, num_warps=warps, **launch_options(logits.device)
    )
    return routing


def _multiply(rows: torch.Tensor, weights: torch.Tensor, routing: Routing, gated: Stream | None = None) -> torch.Tensor:
    """Gives a row for each pair. It takes one for each pair too, or else the stream's, which then go through SwiGLU."""
    (experts, count), top_k = routing.members.shape, routing.scores.shape[1]
    width, depth = len(weights) // experts, weights.shape[1]
    tile = choose_expert_tile(count * top_k / experts, weights)
    out = rows.new_empty(count * top_k, width // 2 if gated else width)
    most_tiles = min(count * top_k, experts * -(-count // tile.rows), experts + count * top_k // tile.rows)
    _expert_product[(-(-width // tile.columns), most_tiles)](
        rows, weights, gated and gated.squares, gated.eps if gated else 0.0, routing.sizes, routing.members, count, out,
        experts, triton.next_power_of_2(experts), top_k, bool(gated), width, depth, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(rows.device),
    )  # fmt: skip
    return out


@triton.jit
def _comparable(logits: tl.tensor) -> tl.tensor:
    """Padding may hold NaN, which would rank first for every expert and crowd real pairs out of the grid."""
    return tl.where(logits > LEAST, logits, LEAST)


@triton.jit(do_not_specialize=["count"])
def _route(
    logits: tl.tensor, count: tl.tensor, sizes: tl.tensor, members: tl.tensor, scores: tl.tensor, E: tl.constexpr,
    BLOCK_E: tl.constexpr, TOP_K: tl.constexpr, BM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each expert finds its own rank in each row, so nothing is sorted. A tie goes to the lower number."""
    expert, rivals = tl.program_id(0), tl.arange(0, BLOCK_E)[None, :]
    size = tl.zeros((), tl.int32)
    wait_for_inputs(OVERLAP)
    for start in range(0, count, BM):
        rows = start + tl.arange(0, BM)
        live = rows < count
        own = _comparable(tl.load(logits + rows * E + expert, live, 0.0))
        theirs = _comparable(tl.load(logits + rows[:, None] * E + rivals, live[:, None] & (rivals < E), LEAST))
        rank = tl.sum(tl.where(rivals < expert, theirs >= own[:, None], theirs > own[:, None]).to(tl.int32), 1)
        chosen = live & (rank < TOP_K)
        places = size + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(members + expert * count + places, rows * TOP_K + rank, chosen)
        tl.store(scores + rows * TOP_K + rank, own, chosen)
        size += tl.sum(chosen.to(tl.int32))
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["count"])
def _expert_product(
    x: tl.tensor, weights: tl.tensor, squares: tl.tensor, eps: tl.tensor, sizes: tl.tensor, members: tl.tensor,
    count: tl.tensor, out: tl.tensor, E: tl.constexpr, BLOCK_E: tl.constexpr, TOP_K: tl.constexpr, GATED: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tile, experts, columns = tl.program_id(1), tl.arange(0, BLOCK_E), tl.program_id(0) * BN + tl.arange(0, BN)
    wait_for_inputs(OVERLAP)
    all_sizes = tl.load(sizes + experts, experts < E, 0)
    tiles = (all_sizes + BM - 1) // BM
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert < E:
        places = (tile - tl.sum(tl.where(is_before, tiles, 0))) * BM + tl.arange(0, BM)
        live = places < tl.sum(tl.where(experts == expert, all_sizes, 0))
        own = tl.load(members + expert * count + places, live, count * TOP_K)
        weight, first_cells = weights + expert.to(tl.int64) * N * K, own.to(tl.int64)[:, None]
        if GATED:
            gate, up = pairs(product(x, weight, None, squares, eps, count, own // TOP_K, columns, N, K, BK))
            halves = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
            activated = narrow(gate * tl.sigmoid(gate) * up, out.dtype.element_ty)
            tl.store(out + first_cells * (N // 2) + halves, activated, live[:, None] & (halves < N // 2))
        else:
            total = narrow(
                product(x, weight, None, None, eps, count * TOP_K, own, columns, N, K, BK), out.dtype.element_ty
            )
            tl.store(out + first_cells * N + columns[None, :], total, live[:, None] & (columns < N)[None, :])


@triton.jit
def _combine(
    outputs: tl.tensor, scores: tl.tensor, logits: tl.tensor, old_residual: tl.tensor, gain: tl.tensor,
    residual: tl.tensor, values: tl.tensor, squares: tl.tensor, zeros: tl.tensor, E: tl.constexpr,
    BLOCK_E: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With `logits`, the softmax is over all experts."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = row * WIDTH + columns, columns < WIDTH
    if gain is not None:
        gains = tl.load(gain + columns, inside, 0.0)
    wait_for_inputs(OVERLAP)
    best, mass, mixed = tl.load(scores + row * TOP_K), 0.0, tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        share = tl.exp(tl.load(scores + row * TOP_K + rank) - best)
        mixed += share * tl.load(outputs + (row * TOP_K + rank) * WIDTH + columns, inside, 0.0).to(tl.float32)
        mass += share
    if logits is not None:
        experts = tl.arange(0, BLOCK_E)
        shares = tl.exp(tl.load(logits + row * E + experts, experts < E, LEAST) - best)
        mass = tl.sum((shares * 2.0**32).to(tl.int64)).to(tl.float32) * 2.0**-32  # Integers add up in any order.
    total = tl.load(old_residual + cells, inside, 0.0) + mixed * (1.0 / mass)
    tl.store(residual + cells, total, inside)
    if gain is not None:
        tl.atomic_add(squares + row, tl.sum(fixed_point_squares(total)), sem="relaxed")
        total *= gains
    tl.store(values + cells, narrow(total, values.dtype.element_ty), inside)
    tl.store(zeros + row, 0, tl.program_id(1) == 0)
