"""Rounds to FP8 (E4M3) and widens it, also on GPUs that have no instructions for it."""

from functools import cache

import torch
import triton
import triton.language as tl

from draftline.kernels import records

LARGEST = tl.constexpr(records.FP8_LARGEST)
NAN = tl.constexpr(0x7F)
_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def as_codes(entries: torch.Tensor) -> torch.Tensor:
    """FP8 as bytes, and any other dtype as it is."""
    return entries.view(torch.uint8) if entries.dtype == records.FP8 else entries


def readable(entries: torch.Tensor) -> torch.Tensor:
    """What `widened` takes fastest."""
    return entries if _converts_fp8(entries.device) else as_codes(entries)


@cache
def _converts_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


@triton.jit
def rounded(numbers: tl.tensor) -> tl.tensor:
    """The nearest codes to float32 numbers, with ties to even. It saturates."""
    sizes = tl.minimum(tl.abs(numbers), LARGEST)
    bits = sizes.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (sizes + 2.0**14).to(tl.int32, bitcast=True)  # The sum's last bit is worth 2**-9.
    signs = numbers.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(sizes < 2.0**-6, subnormal, normal) | signs).to(tl.uint8)


@triton.jit
def widened(entries: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Every dtype holds FP8 exactly."""
    if entries.dtype == tl.uint8:
        codes = entries.to(tl.uint16)
        numbers = (((codes + (codes & 0x80)) << 7).to(tl.float16, bitcast=True) * 256.0).to(dtype)
        if dtype == tl.float16:  # That reads the mark of an overflow as 480.
            numbers = tl.where(codes == NAN, float("nan"), numbers).to(dtype)
    else:
        numbers = entries.to(dtype)
    if _IS_COMPILED and entries.dtype.primitive_bitwidth == 8 and dtype != tl.float32:
        # If the compiler could trace an operand back to bytes, it would deal a small tile's features out to the tensor
        # cores in another order than a large one's, with other bits.
        numbers = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [numbers], numbers.dtype, False, 2)
    return numbers
