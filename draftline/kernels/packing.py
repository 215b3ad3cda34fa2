"""How quantised weights lie in memory, whichever checkpoint they came from.

A weight is its code's value times its scale, rounded once to the model's dtype. Every kernel computes just that
before it multiplies, so a packed matrix gives the same bits as its expansion.

A row of codes is padded to whole lines of 128 bytes, and each 16 bytes are in the order of the tensor cores: word t
holds the inputs 8p + 2t + h, each at bit 16h + p * bits.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

from draftline.kernels.records import Linear, Packing

WHOLE_ROW = 2**30
"""The group of a scale that serves all inputs."""
GROUPS = (WHOLE_ROW, 128, 32)
"""Those that the kernels take. Others are cut into the largest that divides them."""
FP8_SCALE_GAIN = 256
"""Shifted into a float16, an FP8 code is so much too small. Its scale makes that up, and so stays a normal number."""
SYMMETRIC_ZERO = 8
LINE_BITS = 1024


class Codes(NamedTuple):
    """A quantised matrix in plain order."""

    codes: torch.Tensor
    """uint8 [outputs, inputs]: the bits of a float8_e4m3fn, or an integer below 16."""
    bits: int
    scales: torch.Tensor
    """float32 [outputs, groups]."""
    group: int
    zeros: torch.Tensor | None = None
    """[outputs, groups]: the integer that stands for 0, if that is not 8 throughout."""

    def expanded(self) -> torch.Tensor:
        """In float32."""
        inputs = self.codes.shape[1]

        def spread(by_group: torch.Tensor) -> torch.Tensor:
            return by_group if self.group >= inputs else by_group.repeat_interleave(self.group, dim=1)[:, :inputs]

        if self.bits == 8:
            return self.codes.view(torch.float8_e4m3fn).float().mul_(spread(self.scales))
        zeros = SYMMETRIC_ZERO if self.zeros is None else spread(self.zeros)
        return self.codes.float().sub_(zeros).mul_(spread(self.scales))


def pack(matrix: Codes, dtype: torch.dtype, bias: torch.Tensor | None = None) -> Linear:
    (outputs, inputs), bits = matrix.codes.shape, matrix.bits
    padded = functional.pad(matrix.codes, (0, -inputs % (LINE_BITS // bits)))
    ordered = padded.reshape(outputs, -1, 16 // bits, 8).mT.reshape(outputs, -1)
    if bits == 4:
        ordered = ordered[:, 0::2] | ordered[:, 1::2] << 4
    parts = [matrix.scales * FP8_SCALE_GAIN if bits == 8 else matrix.scales]
    parts += [] if matrix.zeros is None else [matrix.zeros]
    scales = torch.stack([part.T.to(dtype) for part in parts], dim=2)
    packing = Packing(scales, bits, matrix.group if len(scales) > 1 else WHOLE_ROW, inputs)
    return Linear(ordered.view(torch.int32), bias, packing=regrouped(packing, kernel_group(packing.group)))


def kernel_group(group: int) -> int:
    return next(size for size in GROUPS if group % size == 0)


def regrouped(packing: Packing, group: int, with_zeros: bool = False) -> Packing:
    """The same weights, with a scale for each `group`, which must divide their own."""
    scales = packing.scales
    if group != packing.group:
        scales = scales[torch.arange(0, packing.inputs, group, device=scales.device) // packing.group]
    if with_zeros and not packing.has_zeros:
        scales = functional.pad(scales, (0, 1), value=SYMMETRIC_ZERO)
    return packing._replace(scales=scales.contiguous(), group=group)


def expand(layer: Linear) -> Linear:
    """As a dense layer, which it may be already."""
    if not layer.packing:
        return layer
    scales, bits, group, inputs = layer.packing
    codes = layer.weight.view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2)
    codes = codes.view(layer.outputs, -1, 8, 16 // bits).mT.reshape(layer.outputs, -1)[:, :inputs]
    scale, *zeros = scales.float().transpose(0, 1).unbind(2)
    matrix = Codes(codes, bits, scale / FP8_SCALE_GAIN if bits == 8 else scale, group, *zeros)
    return layer._replace(weight=matrix.expanded().to(scales.dtype).contiguous(), packing=None)


def packed_bytes(outputs: int, inputs: int, bits: int, group: int, has_zeros: bool, dtype: torch.dtype) -> int:
    groups = -(-inputs // kernel_group(group)) if group < inputs else 1
    return outputs * (-(-inputs * bits // LINE_BITS) * LINE_BITS // 8 + groups * (1 + has_zeros) * dtype.itemsize)
