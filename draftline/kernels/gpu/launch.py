"""What a launch may use: the CUDA kernels on Hopper, and from Hopper on a start while the kernel before still runs."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

import draftline_ops


@cache
def cuda_kernel_processors(device: torch.device) -> int:
    """Loads the CUDA kernels. They need Hopper, so any other device has 0."""
    if device.type == "cpu" or torch.cuda.get_device_capability(device)[0] != 9:
        return 0
    draftline_ops.load_cuda_library()
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def launch_options(device: torch.device, overlap: bool = True) -> dict[str, Any]:
    """With `overlap` false the kernel waits for all before it, whose results anything after may read early."""
    capable = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"OVERLAP": capable, "launch_pdl": capable and overlap, "enable_fp_fusion": False}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Before this call a kernel may write nothing, and read only what was written before the pass's `lookup`:
    any kernel since may still run."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def start_next_and_wait(OVERLAP: tl.constexpr) -> None:
    """As `wait_for_inputs`, for a short kernel: the product after it then loads its weights a kernel sooner."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts moving each pointer's 128-byte line into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1
    )
