"""A mixture of experts, with no help from the host.

Rows that chose the same expert share a read of its weights. Each choice's output is stored apart, and a row adds its
own in the order of their ranks: its bits do not depend on the company that it had.
"""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.gpu.packed import weight_argument
from draftline.kernels.gpu.packed_tiles import choose_experts_tile, choose_triton_tile
from draftline.kernels.gpu.product import activate, product
from draftline.kernels.gpu.projections import linear, linear_of_stream
from draftline.kernels.gpu.routing import LEAST, Routing, route
from draftline.kernels.gpu.rows import empty_stream, fixed_point_squares, narrow
from draftline.kernels.gpu.stacked_tiles import choose_stacked_tile
from draftline.kernels.records import Experts, Linear, Norm, Stream


def prepare_experts(experts: Experts) -> Experts:
    return experts


def add_experts(stream: Stream, experts: Experts, next_norm: Norm | None) -> Stream:
    return _add(stream, linear_of_stream(stream, experts.router), experts, next_norm, stream.residual)


def mix_experts(rows: torch.Tensor, routed_by: torch.Tensor, experts: Experts) -> torch.Tensor:
    logits = linear(routed_by, experts.router, rows.new_empty(len(rows), experts.router.outputs, dtype=torch.float32))
    stream = Stream(rows, rows, zeros=rows.new_empty(len(rows), dtype=torch.int64))
    return _add(stream, logits, experts, None, None).residual


def _add(
    stream: Stream, logits: torch.Tensor, experts: Experts, next_norm: Norm | None, residual: torch.Tensor | None
) -> Stream:
    routing = route(logits, experts.routed, experts.top_k, experts.has_shared, experts.sigmoid)
    shared_gate_up, shared_down = experts.shared_apart or (None, None)
    activated = _multiply(stream.values, experts.gate_up, shared_gate_up, routing, stream, experts.is_gelu)
    outputs = _multiply(activated, experts.down, shared_down, routing, gains=experts.gains)
    count, width = stream.residual.shape
    assert stream.zeros is not None
    out = empty_stream(count, width, outputs.dtype, stream.zeros, next_norm)
    block = min(triton.next_power_of_2(width), 256 if count <= 32 else 1024)
    _combine[(count, -(-width // block))](
        outputs, routing.scores, logits, experts.sigmoid and experts.sigmoid.scale, residual,
        next_norm and next_norm.gain, out.residual, out.values, stream.zeros, out.zeros,
        experts.routed, triton.next_power_of_2(experts.routed), experts.top_k, int(experts.has_shared), logits.shape[1],
        bool(experts.renormalises), width, block, **launch_options(outputs.device),
    )  # fmt: skip
    return out


def _multiply(
    rows: torch.Tensor,
    stack: Linear,
    last: Linear | None,
    routing: Routing,
    gated: Stream | None = None,
    is_gelu: bool = False,
    gains: torch.Tensor | None = None,
) -> torch.Tensor:
    """Gives a row for each pair. It takes one for each pair too, or else the stream's, which are then gated.

    `last` is an expert that follows those in the stack.
    """
    (experts, count), top_k = routing.members.shape, routing.scores.shape[1]
    width, depth, rows_each = stack.outputs // (experts - bool(last)), rows.shape[1], count * top_k / experts
    out = rows.new_empty(count * top_k, width // 2 if gated else width)
    squares, eps = (gated.squares, gated.eps) if gated else (None, 0.0)
    if stack.packing and not last and (cuda_tile := choose_experts_tile(rows, stack, experts, len(out))):
        torch.ops.draftline.packed_experts.default(
            rows, stack.weight, *stack.packing[:3], *cuda_tile, squares, eps, routing.sizes, routing.members, out,
            gains, bool(gated), is_gelu,
        )  # fmt: skip
        return out
    if packed := next((layer for layer in (stack, last) if layer and layer.packing), None):
        tile = choose_triton_tile(rows_each, width * min(count * top_k, experts), packed)
    else:
        tile = choose_stacked_tile(rows_each, stack.weight)
    most_tiles = min(count * top_k, experts * -(-count // tile.rows), experts + count * top_k // tile.rows)
    _expert_product[(-(-width // tile.columns), most_tiles)](
        rows, weight_argument(stack), last and weight_argument(last), squares, eps, routing.sizes, routing.members,
        count, out, gains, is_gelu, experts, triton.next_power_of_2(experts), top_k, bool(gated), width, depth,
        *tile[:3], num_warps=tile.warps, num_stages=tile.stages, **launch_options(rows.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _expert_product(
    x: tl.tensor, stack: tl.tensor, last: tl.tensor, squares: tl.tensor, eps: tl.tensor, sizes: tl.tensor,
    members: tl.tensor, count: tl.tensor, out: tl.tensor, gains: tl.tensor, IS_GELU: tl.constexpr,
    E: tl.constexpr, BLOCK_E: tl.constexpr, TOP_K: tl.constexpr, GATED: tl.constexpr,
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
        first_cells = own.to(tl.int64)[:, None]
        if GATED:
            rows, end = own // TOP_K, count
        else:
            rows, end = own, count * TOP_K
        if last is not None and expert == E - 1:
            total = product(x, last, None, squares, eps, end, rows, columns, N, K, BK)
        else:
            total = product(x, stack, None, squares, eps, end, rows, columns, N, K, BK, matrix=expert)
        if GATED:
            halves = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
            activated = narrow(activate(total, IS_GELU), out.dtype.element_ty)
            tl.store(out + first_cells * (N // 2) + halves, activated, live[:, None] & (halves < N // 2))
        else:
            if gains is not None:
                total *= tl.load(gains + expert)
            total = narrow(total, out.dtype.element_ty)
            tl.store(out + first_cells * N + columns[None, :], total, live[:, None] & (columns < N)[None, :])


@triton.jit
def _combine(
    outputs: tl.tensor, scores: tl.tensor, logits: tl.tensor, scale: tl.tensor, old_residual: tl.tensor,
    gain: tl.tensor, residual: tl.tensor, values: tl.tensor, squares: tl.tensor, zeros: tl.tensor, E: tl.constexpr,
    BLOCK_E: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, LOGITS: tl.constexpr,
    RENORMALISES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With a `scale`, the shares are sigmoids."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = row * WIDTH + columns, columns < WIDTH
    if gain is not None:
        gains = tl.load(gain + columns, inside, 0.0)
    wait_for_inputs(OVERLAP)
    first = row * (TOP_K + SHARED)
    best, mass, mixed = tl.load(scores + first), 0.0, tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        logit = tl.load(scores + first + rank)
        share = tl.exp(logit - best) if scale is None else tl.sigmoid(logit)
        mixed += share * tl.load(outputs + (first + rank) * WIDTH + columns, inside, 0.0).to(tl.float32)
        mass += share
    if scale is not None:
        mass = (mass + 1e-20 if RENORMALISES else 1.0) / scale
    elif not RENORMALISES:
        experts = tl.arange(0, BLOCK_E)
        shares = tl.exp(tl.load(logits + row * LOGITS + experts, experts < E, LEAST) - best)
        mass = tl.sum((shares * 2.0**32).to(tl.int64)).to(tl.float32) * 2.0**-32  # Integers add up in any order.
    total = mixed * (1.0 / mass)
    if old_residual is not None:
        total += tl.load(old_residual + cells, inside, 0.0)
    if SHARED:
        shared = tl.load(outputs + (first + TOP_K) * WIDTH + columns, inside, 0.0).to(tl.float32)
        total += tl.sigmoid(tl.load(scores + first + TOP_K)) * shared if scale is None else shared
    tl.store(residual + cells, total, inside)
    if gain is not None:
        tl.atomic_add(squares + row, tl.sum(fixed_point_squares(total)), sem="relaxed")
        total *= gains
    tl.store(values + cells, narrow(total, values.dtype.element_ty), inside)
    tl.store(zeros + row, 0, tl.program_id(1) == 0)
