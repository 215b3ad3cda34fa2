"""For models that norm a branch's output before they add it, and cap their logits.

That norm needs the whole row, so the sum cannot be fused into the product. One kernel does it and the next norm.
"""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.gpu.rows import levelled
from draftline.kernels.records import Norm, Stream

_LOGITS_AT_ONCE = 2048


@triton.jit
def _add_normed(
    old_residual: tl.tensor, rows: tl.tensor, gain: tl.tensor, eps: tl.tensor, scale: tl.tensor, next_gain: tl.tensor,
    first_gain: tl.tensor, second: tl.tensor, second_gain: tl.tensor, residual: tl.tensor, values: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gains = tl.load(gain + columns, inside, 0.0)
    if next_gain is not None:
        next_gains = tl.load(next_gain + columns, inside, 0.0)
    if second is not None:
        first_gains, second_gains = (
            tl.load(first_gain + columns, inside, 0.0),
            tl.load(second_gain + columns, inside, 0.0),
        )
    wait_for_inputs(OVERLAP)
    branch, total = tl.load(rows + cells, inside, 0.0), tl.load(old_residual + cells, inside, 0.0)
    if second is not None:
        other = tl.load(second + cells, inside, 0.0)
        branch = levelled(branch, eps, WIDTH) * first_gains + levelled(other, eps, WIDTH) * second_gains
    total = (total + levelled(branch, eps, WIDTH) * gains) * scale
    tl.store(residual + cells, total, inside)
    if next_gain is not None:
        total = levelled(total, eps, WIDTH) * next_gains
    tl.store(values + cells, total, inside)


def add_normed(
    stream: Stream,
    rows: torch.Tensor,
    norm: Norm,
    next_norm: Norm | None,
    scale: float = 1.0,
    pair: tuple[Norm, torch.Tensor, Norm] | None = None,
) -> Stream:
    """All the norms must have one epsilon."""
    (count, width), out = rows.shape, Stream(torch.empty_like(stream.residual), torch.empty_like(stream.values))
    block, both = triton.next_power_of_2(width), (pair[0].gain, pair[1], pair[2].gain) if pair else (None,) * 3
    _add_normed[(count,)](
        stream.residual, rows, *norm, scale, next_norm and next_norm.gain, *both, out.residual, out.values, width,
        block, num_warps=min(max(block // 512, 1), 16), **launch_options(rows.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["size"])
def _cap_logits(logits: tl.tensor, size: tl.tensor, cap: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    raw = tl.load(logits + cells, cells < size, 0.0)
    capped = (2 * tl.sigmoid(raw * (2 / cap)) - 1) * cap
    tl.store(logits + cells, capped, (cells < size) & (raw != float("-inf")))


def cap_logits(logits: torch.Tensor, cap: float) -> torch.Tensor:
    size, options = logits.numel(), launch_options(logits.device)
    _cap_logits[(triton.cdiv(size, _LOGITS_AT_ONCE),)](logits, size, float(cap), _LOGITS_AT_ONCE, **options)
    return logits
