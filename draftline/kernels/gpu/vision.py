"""What resizing a picture and a ViT's layer need. No picture is batched with another, so any order of sums will do."""

import torch
import triton
import triton.language as tl
from torch import nn

from draftline.kernels.cpu.vision import WEIGHT_BITS

_TILE = 4, 128


# A photo of a new size must not wait for the compiler.
@triton.jit(do_not_specialize=["height", "width", "last", "tap_count", "channel_stride", "y_stride", "x_stride"])
def _resample(
    image: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    last: int,
    tap_count: int,
    channel_stride: int,
    y_stride: int,
    x_stride: int,
    VERTICAL: tl.constexpr,
    BITS: tl.constexpr,
    TILE_Y: tl.constexpr,
    TILE_X: tl.constexpr,
) -> None:
    across, channel = tl.cdiv(width, TILE_X), tl.program_id(1).to(tl.int64)
    # Lanes past the edge repeat its pixels, which spares every mask.
    y = tl.minimum(tl.program_id(0) // across * TILE_Y + tl.arange(0, TILE_Y), height - 1)[:, None]
    x = tl.minimum(tl.program_id(0) % across * TILE_X + tl.arange(0, TILE_X), width - 1)[None, :]
    if VERTICAL:
        lines, column, size, stride = image + x.to(tl.int64) * x_stride, taps + y, height, y_stride
    else:
        lines, column, size, stride = image + y.to(tl.int64) * y_stride, taps + x, width, x_stride
    first = tl.load(column)
    sums = tl.full((TILE_Y, TILE_X), 1 << (BITS - 1), tl.int32)
    for tap in range(tap_count):
        pixels = tl.load(lines + channel * channel_stride + tl.minimum(first + tap, last).to(tl.int64) * stride)
        sums += pixels.to(tl.int32) * tl.load(column + (tap + 1) * size)
    tl.store(out + (channel * height + y) * width + x, tl.minimum(tl.maximum(sums >> BITS, 0), 255).to(tl.uint8))


def resample(image: torch.Tensor, taps: torch.Tensor, axis: int) -> torch.Tensor:
    channels, height, width = (taps.shape[1] if at == axis else size for at, size in enumerate(image.shape))
    out = image.new_empty(channels, height, width)
    grid = triton.cdiv(height, _TILE[0]) * triton.cdiv(width, _TILE[1]), channels
    sizes = height, width, image.shape[axis] - 1, len(taps) - 1
    with torch.cuda.device_of(image):
        _resample[grid](image, taps, out, *sizes, *image.stride(), axis == 1, WEIGHT_BITS, *_TILE)
    return out


@triton.jit
def _add_layer_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(residual + cells, inside, 0.0) + tl.load(update + cells, inside, 0.0)
    tl.store(residual + cells, row, inside)
    row = row.to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + cells, normed * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


def add_layer_norm(residual: torch.Tensor, update: torch.Tensor, norm: nn.LayerNorm) -> torch.Tensor:
    (count, width), out = residual.shape, torch.empty_like(residual)
    with torch.cuda.device_of(residual):
        _add_layer_norm[(count,)](
            residual, update, norm.weight, norm.bias, out, norm.eps, width, triton.next_power_of_2(width), num_warps=2
        )
    return out


def linear_gelu(rows: torch.Tensor, linear: nn.Linear) -> torch.Tensor:
    """cuBLAS applies the tanh form as it writes the product."""
    return torch._addmm_activation(linear.bias, rows, linear.weight.T, use_gelu=True)
