"""The core of every matrix product, and its launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, prefetch
from draftline.kernels.gpu.products import packed_tiles, tiles
from draftline.kernels.gpu.products.packed import expanded, unpacked, weight_argument
from draftline.kernels.gpu.rows import inverse_rms
from draftline.kernels.records import Linear


class ProductKernels(NamedTuple):
    """The kernels for one fused product, which take the same arguments and give the same bits."""

    tiled: Any
    """In OpenAI Triton."""
    epilogue: str
    """Ends the names of the CUDA ops, which exist only once a Hopper GPU has loaded them."""
    may_be_wide: bool = True


def launch_product(kernels: ProductKernels, rows: torch.Tensor, layer: Linear, *arguments: Any) -> None:
    (count, depth), width = rows.shape, layer.outputs
    if layer.packing and packed_tiles.is_worth_expanding(rows, _packed_tile(kernels, rows, layer)):
        layer = expanded(layer)
    if chosen := _cuda_kernel(kernels, rows, layer):
        name, sizes = chosen
        getattr(torch.ops.draftline, f"{name}_{kernels.epilogue}").default(rows, *layer[:3], *sizes, *arguments)
        return
    tile = (
        packed_tiles.choose_triton_tile(count, width, layer)
        if layer.packing
        else tiles.choose_tile(count, layer.weight)
    )
    # Row tiles vary fastest, so that programs which share weights run together.
    grid = (-(-count // tile.rows), -(-width // tile.columns))
    kernels.tiled[grid](
        rows, weight_argument(layer), layer.bias, layer.addend, count, *arguments, width, depth, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(rows.device),
    )  # fmt: skip


def _cuda_kernel(kernels: ProductKernels, rows: torch.Tensor, layer: Linear) -> tuple[str, tuple[Any, ...]] | None:
    """Its name, and what it takes besides the operands and the epilogue's arguments."""
    if layer.packing:
        packed = _packed_tile(kernels, rows, layer)
        return ("packed", (*layer.packing[:3], *packed)) if packed else None
    if thin := tiles.choose_thin_tile(len(rows), layer.weight):
        return "thin", thin
    wide = tiles.choose_wide_tile(len(rows), layer.weight) if kernels.may_be_wide else None
    return ("wide", wide) if wide else None


def _packed_tile(kernels: ProductKernels, rows: torch.Tensor, layer: Linear) -> packed_tiles.PackedTile | None:
    return packed_tiles.choose_cuda_tile(rows, layer, kernels.epilogue == "add_projection", kernels.may_be_wide)


@triton.jit
def begin(
    weight: tl.tensor, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the program's rows and columns, with its first weights on their way to L2."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    if OVERLAP and BM <= 64:
        lines, outputs = tl.arange(0, 1024 // BN)[None, :], tl.minimum(columns, N - 1).to(tl.int64)[:, None]
        if not isinstance(weight, tl.tensor):
            prefetch(weight.words + outputs * weight.ROW_WORDS + tl.minimum(lines * 32, weight.ROW_WORDS - 1))
        else:
            prefetch(weight + outputs * K + tl.minimum(lines * 64, K - 1))
    return rows, columns


@triton.jit
def product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, squares: tl.tensor, eps: tl.tensor, count: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, N: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, addend: tl.tensor = None,
    matrix: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """The tile of x @ weight.T + bias in float32, x being divided by its root mean square if that is due.

    `weight` is a pointer or `Packed`, and `matrix` picks one from a stack.
    """
    steps = tl.arange(0, BK)
    live = rows < count
    if squares is not None:
        row_squares = tl.load(squares + rows, live, 0)
    left = x + rows[:, None] * K + steps[None, :]
    outputs = tl.minimum(columns, N - 1)
    if isinstance(weight, tl.tensor):
        if matrix is not None:
            weight += matrix.to(tl.int64) * N * K
        right = weight + outputs.to(tl.int64)[None, :] * K + steps[:, None]
    elif matrix is not None:
        outputs += matrix * N
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, K, BK):
        if not isinstance(weight, tl.tensor):
            wanted = live[:, None] if K % BK == 0 else live[:, None] & (steps < K - start)[None, :]
            a, b = tl.load(left + start, wanted, 0.0), tl.trans(unpacked(weight, outputs, start, K, BK))
        elif K % BK == 0:
            a, b = tl.load(left + start, live[:, None], 0.0), tl.load(right + start)
        else:
            inside = steps < K - start
            a = tl.load(left + start, live[:, None] & inside[None, :], 0.0)
            b = tl.load(right + start, inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if squares is not None:
        total *= inverse_rms(row_squares, eps, K)[:, None]
    if bias is not None:
        total += tl.load(bias + columns, columns < N, 0.0)[None, :]
    if addend is not None:
        cells = rows.to(tl.int64)[:, None] * N + columns[None, :]
        total += tl.load(addend + cells, live[:, None] & (columns < N)[None, :], 0.0)
    return total


@triton.jit
def pairs(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def turned(tile: tl.tensor, turns: tl.tensor) -> tl.tensor:
    """RoPE, of neighbouring columns."""
    first, second = pairs(tile)
    cosine, sine = pairs(turns)
    return tl.reshape(tl.join(first * cosine - second * sine, second * cosine + first * sine), tile.shape)


@triton.jit
def activate(tile: tl.tensor, IS_GELU: tl.constexpr) -> tl.tensor:
    """Of gate and up in turn. GELU's tanh form is a sigmoid of a cubic."""
    gate, up = pairs(tile)
    opening = gate * (gate * gate * 0.0713548163 + 1.5957691216) if IS_GELU else gate
    return gate * tl.sigmoid(opening) * up
