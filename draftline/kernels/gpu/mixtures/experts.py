"""A mixture of experts, with no help from the host.

Rows that chose the same expert share a read of its weights. Each choice's output is stored apart, and a row adds its
own in the order of their ranks: its bits do not depend on the company that it had.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, start_next_and_wait, wait_for_inputs
from draftline.kernels.gpu.mixtures.expert_tiles import choose_experts_tiles, routes_itself
from draftline.kernels.gpu.mixtures.routing import LEAST, Routing, route
from draftline.kernels.gpu.products.packed import weight_argument
from draftline.kernels.gpu.products.packed_tiles import choose_triton_tile
from draftline.kernels.gpu.products.product import activate, product
from draftline.kernels.gpu.products.projections import linear, linear_of_stream
from draftline.kernels.gpu.products.stacked_tiles import choose_stacked_tile
from draftline.kernels.gpu.rows import empty_stream, fixed_point_squares
from draftline.kernels.records import Experts, Linear, Norm, Stream


class _Call(NamedTuple):
    """What both kernels take for one product. `out` has a row for each pair, and so has `rows`, unless it is gated."""

    rows: torch.Tensor
    squares: torch.Tensor | None
    eps: float
    out: torch.Tensor
    gains: torch.Tensor | None
    is_gated: bool
    is_gelu: bool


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
    routing, outputs = _pair_outputs(stream, logits, experts)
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


def _pair_outputs(stream: Stream, logits: torch.Tensor, experts: Experts) -> tuple[Routing, torch.Tensor]:
    """What each pair's expert makes of its row."""
    rows, stacks, sigmoid = stream.values, (experts.gate_up, experts.down), experts.sigmoid
    count, choices = len(rows), experts.top_k + experts.has_shared
    tiles = choose_experts_tiles(rows, experts)
    if tiles and routes_itself(count, experts):
        routing = Routing(None, None, logits.new_empty(count, choices))
    else:
        routing = route(logits, experts.routed, experts.top_k, experts.has_shared, sigmoid)
    activated, outputs = (rows.new_empty(count * choices, size) for size in (experts.width, rows.shape[1]))
    calls = (
        _Call(rows, stream.squares, stream.eps, activated, None, True, experts.is_gelu),
        _Call(activated, None, 0.0, outputs, experts.gains, False, False),
    )
    if tiles:
        router = logits, sigmoid and sigmoid.bias, experts.routed, experts.has_shared
        for call, stack, tile in zip(calls, stacks, tiles, strict=True):
            form = stack.packing[:3] if stack.packing else (None, 16, 0)
            torch.ops.draftline.experts_product.default(stack.weight, *form, *tile, *routing, *router, *call)
    else:
        for call, stack, last in zip(calls, stacks, experts.shared_apart or (None, None), strict=True):
            _multiply(call, stack, last, routing, experts.routed + experts.has_shared)
    return routing, outputs


def _multiply(call: _Call, stack: Linear, last: Linear | None, routing: Routing, experts: int) -> None:
    """`last` is an expert that follows those in the stack."""
    (count, top_k), width, depth = routing.scores.shape, stack.outputs // (experts - bool(last)), call.rows.shape[1]
    rows_each = count * top_k / experts
    if packed := next((layer for layer in (stack, last) if layer and layer.packing), None):
        tile = choose_triton_tile(rows_each, width * min(count * top_k, experts), packed)
    else:
        tile = choose_stacked_tile(rows_each, stack.weight)
    most_tiles = min(count * top_k, experts * -(-count // tile.rows), experts + count * top_k // tile.rows)
    _expert_product[(-(-width // tile.columns), most_tiles)](
        weight_argument(stack), last and weight_argument(last), routing.sizes, routing.members, count, *call,
        experts, triton.next_power_of_2(experts), top_k, width, depth, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(call.rows.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _expert_product(
    stack: tl.tensor, last: tl.tensor, sizes: tl.tensor, members: tl.tensor, count: tl.tensor, x: tl.tensor,
    squares: tl.tensor, eps: tl.tensor, out: tl.tensor, gains: tl.tensor, GATED: tl.constexpr, IS_GELU: tl.constexpr,
    E: tl.constexpr, BLOCK_E: tl.constexpr, TOP_K: tl.constexpr,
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
            activated = activate(total, IS_GELU).to(out.dtype.element_ty)
            tl.store(out + first_cells * (N // 2) + halves, activated, live[:, None] & (halves < N // 2))
        else:
            if gains is not None:
                total *= tl.load(gains + expert)
            total = total.to(out.dtype.element_ty)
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
    start_next_and_wait(OVERLAP)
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
    tl.store(values + cells, total, inside)
    tl.store(zeros + row, 0, tl.program_id(1) == 0)
