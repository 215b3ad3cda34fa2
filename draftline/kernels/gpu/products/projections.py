"""Matrix products with their neighbours fused in, which leaves four for a decoder layer."""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import wait_for_inputs
from draftline.kernels.gpu.products.product import ProductKernels, activate, begin, launch_product, product
from draftline.kernels.gpu.rows import empty_stream, fixed_point_squares, norm_pair_with_zeros
from draftline.kernels.records import Linear, Norm, Stream


def prepare(layer: Linear) -> Linear:
    return layer


@triton.jit(do_not_specialize=["count"])
def _linear(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, addend: tl.tensor, count: tl.tensor, squares: tl.tensor,
    eps: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = begin(weight, N, K, BM, BN, OVERLAP)
    wait_for_inputs(OVERLAP)
    total = product(x, weight, bias, squares, eps, count, rows, columns, N, K, BK, addend)
    inside = (rows < count)[:, None] & (columns < N)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * N + columns[None, :], total, inside)


_LINEAR = ProductKernels(_linear, "linear")


def linear(rows: torch.Tensor, layer: Linear, out: torch.Tensor | None = None) -> torch.Tensor:
    out = rows.new_empty(len(rows), layer.outputs) if out is None else out
    launch_product(_LINEAR, rows, layer, None, 0.0, out)
    return out


def project(stream: Stream, layer: Linear) -> torch.Tensor:
    out = stream.values.new_empty(len(stream.values), layer.outputs)
    launch_product(_LINEAR, stream.values, layer, stream.squares, stream.eps, out)
    return out


def linear_of_stream(stream: Stream, layer: Linear) -> torch.Tensor:
    out = stream.residual.new_empty(len(stream.values), layer.outputs)
    launch_product(_LINEAR, stream.values, layer, stream.squares, stream.eps, out)
    return out


@triton.jit(do_not_specialize=["count"])
def _gated(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, addend: tl.tensor, count: tl.tensor, squares: tl.tensor,
    eps: tl.tensor, out: tl.tensor, IS_GELU: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = begin(weight, N, K, BM, BN, OVERLAP)
    wait_for_inputs(OVERLAP)
    total = product(x, weight, bias, squares, eps, count, rows, columns, N, K, BK, addend)
    halves = tl.program_id(1) * (BN // 2) + tl.arange(0, BN // 2)
    inside = (rows < count)[:, None] & (halves < N // 2)[None, :]
    activated = activate(total, IS_GELU).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * (N // 2) + halves[None, :], activated, inside)


_GATED = ProductKernels(_gated, "gated")


def gated(stream: Stream, layer: Linear, is_gelu: bool = False) -> torch.Tensor:
    out = stream.values.new_empty(len(stream.values), layer.outputs // 2)
    launch_product(_GATED, stream.values, layer, stream.squares, stream.eps, out, is_gelu)
    return out


@triton.jit(do_not_specialize=["count"])
def _add_projection(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, addend: tl.tensor, count: tl.tensor, old_residual: tl.tensor,
    gain: tl.tensor, residual: tl.tensor, values: tl.tensor, squares: tl.tensor, zeros: tl.tensor, N: tl.constexpr,
    K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = begin(weight, N, K, BM, BN, OVERLAP)
    cells = rows[:, None] * N + columns[None, :]
    inside = (rows < count)[:, None] & (columns < N)[None, :]
    if gain is not None:
        gains = tl.load(gain + columns, columns < N, 0.0)
    wait_for_inputs(OVERLAP)
    total = product(x, weight, bias, None, 0.0, count, rows, columns, N, K, BK, addend)
    if old_residual is not None:
        total += tl.load(old_residual + cells, inside, 0.0)
    tl.store(residual + cells, total, inside)
    if gain is not None:
        part = tl.sum(fixed_point_squares(tl.where(inside, total, 0.0)), 1)
        tl.atomic_add(squares + rows, part, rows < count, sem="relaxed")
        total *= gains[None, :]
    tl.store(values + cells, total, inside)
    tl.store(zeros + rows, 0, (rows < count) & (tl.program_id(1) == 0))


_ADD_PROJECTION = ProductKernels(_add_projection, "add_projection")


def _project_into(
    residual: torch.Tensor | None, zeros: torch.Tensor, rows: torch.Tensor, layer: Linear, norm: Norm | None
) -> Stream:
    out = empty_stream(len(rows), layer.outputs, rows.dtype, zeros, norm)
    launch_product(
        _ADD_PROJECTION, rows, layer, residual, norm and norm.gain, out.residual, out.values, zeros, out.zeros
    )
    return out


def add_projection(stream: Stream, rows: torch.Tensor, layer: Linear, next_norm: Norm | None) -> Stream:
    assert stream.zeros is not None
    return _project_into(stream.residual, stream.zeros, rows, layer, next_norm)


def project_pair(
    left: torch.Tensor, right: torch.Tensor, norms: tuple[Norm, Norm] | None, layer: Linear, next_norm: Norm | None
) -> Stream:
    joined, zeros = norm_pair_with_zeros(left, right, norms)
    return _project_into(None, zeros, joined, layer, next_norm)
