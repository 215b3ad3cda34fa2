"""Turns tiles of packed weights into numbers, by the rule and the layout of `kernels/packing.py`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels import packing
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import Linear

SYMMETRIC_ZERO = tl.constexpr(packing.SYMMETRIC_ZERO)


class Packed(NamedTuple):
    """What a kernel gets in place of a dense weight's pointer. The capitals are constants."""

    words: Any
    scales: Any
    BITS: Any
    GROUP: Any
    ROW_WORDS: Any
    OUTPUTS: Any
    HAS_ZEROS: Any


def weight_argument(layer: Linear) -> torch.Tensor | Packed:
    if not (own := layer.packing):
        return layer.weight
    constants = own.bits, own.group, layer.weight.shape[1], layer.outputs, own.has_zeros
    return Packed(layer.weight, own.scales, *map(tl.constexpr, constants))


@triton.jit
def unpacked(weight: Packed, outputs: tl.tensor, start: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """[outputs, BK] weights from input `start` on. Past K they are finite.

    With `tl.join` here, the compiler would deal the inputs out to the tensor cores in another order, with other bits.
    """
    BN: tl.constexpr = outputs.shape[0]
    dtype: tl.constexpr = weight.scales.dtype.element_ty
    places = start // (32 // weight.BITS) + tl.arange(0, BK * weight.BITS // 32)
    words = tl.load(weight.words + outputs.to(tl.int64)[:, None] * weight.ROW_WORDS + places[None, :])
    words = tl.reshape(words.to(tl.uint32, bitcast=True), (BN, BK * weight.BITS // 128, 1, 4, 1))
    shifts = (tl.arange(0, 16 // weight.BITS) * weight.BITS).to(tl.uint32)[None, None, :, None, None]
    pairs = _fp8(words << (8 - shifts), dtype) if weight.BITS == 8 else _int4(words >> shifts, dtype)
    halves = (pairs >> (tl.arange(0, 2) * 16).to(tl.uint32)[None, None, None, None, :]).to(tl.uint16)
    values = halves.to(tl.bfloat16 if dtype == tl.bfloat16 else tl.float16, bitcast=True).to(dtype)

    SHARING: tl.constexpr = min(weight.GROUP, BK)
    values = tl.reshape(values, (BN, BK // SHARING, SHARING))
    groups = tl.arange(0, BK // SHARING)
    if weight.GROUP < K:
        groups = tl.minimum(start // weight.GROUP + groups, (K - 1) // weight.GROUP)
    cells = (groups[None, :] * weight.OUTPUTS + outputs[:, None])[:, :, None] * (1 + weight.HAS_ZEROS)
    scales = _load_narrow(weight.scales, cells)
    if weight.BITS == 4:
        zeros = _load_narrow(weight.scales, cells + 1) if weight.HAS_ZEROS else SYMMETRIC_ZERO
        values -= zeros + (128 if dtype == tl.bfloat16 else 1024)
    elif dtype == tl.bfloat16:
        scales = (scales.to(tl.float32) * 2.0**112).to(dtype)  # Its exponent has a larger bias than a float16's.
    return tl.reshape(values * scales, (BN, BK))


@triton.jit
def _load_narrow(numbers: tl.tensor, cells: tl.tensor) -> tl.tensor:
    """In whole words, since the compiler loads nothing smaller ahead of its use."""
    if numbers.dtype.element_ty == tl.float32:
        loaded = tl.load(numbers + cells)
    else:
        words = tl.load(numbers.to(tl.pointer_type(tl.uint32)) + cells // 2)
        loaded = (words >> (cells % 2 * 16).to(tl.uint32)).to(tl.uint16).to(numbers.dtype.element_ty, bitcast=True)
    return loaded


@triton.jit
def _fp8(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each half's upper byte, moved to the fields of a 16-bit float."""
    return (words & 0x80008000) | (words & 0x7F007F00) >> (4 if dtype == tl.bfloat16 else 1)


@triton.jit
def _int4(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each half's lowest nibble, as the last bits of 128 in bfloat16, or else of 1024."""
    return (words & 0x000F000F) | (0x43004300 if dtype == tl.bfloat16 else 0x64006400)


@triton.jit
def _expand(weight: Packed, out: tl.tensor, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr) -> None:
    outputs = tl.minimum(tl.program_id(1) * BN + tl.arange(0, BN), weight.OUTPUTS - 1)
    start = tl.program_id(0) * BK
    inputs = (start + tl.arange(0, BK))[None, :]
    tl.store(out + outputs.to(tl.int64)[:, None] * K + inputs, unpacked(weight, outputs, start, K, BK), inputs < K)


@triton.jit
def _settle(OVERLAP: tl.constexpr) -> None:
    wait_for_inputs(OVERLAP)


def expanded(layer: Linear) -> Linear:
    """A dense copy, for one product."""
    assert layer.packing
    inputs, line = layer.packing.inputs, packing.LINE_BITS // layer.bits
    out = layer.packing.scales.new_empty(layer.outputs, inputs)
    grid = triton.cdiv(inputs, line), triton.cdiv(layer.outputs, 32)
    _expand[grid](weight_argument(layer), out, inputs, 32, line, enable_fp_fusion=False)
    _settle[(1,)](**launch_options(out.device, overlap=False))  # A product reads its weights early.
    return layer._replace(weight=out, packing=None)
