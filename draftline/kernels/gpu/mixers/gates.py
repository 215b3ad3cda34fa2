"""Attention's output gate."""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs

_BLOCK = 1024


@triton.jit(do_not_specialize=["size"])
def _gate(
    rows: tl.tensor, gates: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    opening = tl.sigmoid(tl.load(gates + cells, cells < size, 0.0).to(tl.float32))
    tl.store(out + cells, tl.load(rows + cells, cells < size, 0.0).to(tl.float32) * opening, cells < size)


def gate(rows: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    out, size = torch.empty_like(rows), rows.numel()
    _gate[(triton.cdiv(size, _BLOCK),)](rows, gates, out, size, _BLOCK, **launch_options(rows.device))
    return out
