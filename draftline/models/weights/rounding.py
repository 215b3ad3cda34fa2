"""Quantises a plain matrix by rounding each weight to its nearest code."""

import torch
from torch.nn import functional

from draftline.kernels.packing import FP8_SCALE_GAIN, SYMMETRIC_ZERO, WHOLE_ROW, Codes
from draftline.models.files.schemes import Format

_FP8_LARGEST = 448
_WEIGHTS_AT_ONCE = 2**25
_LEAST_SCALE = 2.0**-14
"""The smallest normal float16."""


def quantise(matrix: torch.Tensor, form: Format, device: torch.device) -> Codes:
    """A piece at a time, so that `device` never holds the plain matrix."""
    pieces = matrix.split(max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1))
    codes, scales, zeros = zip(*(_round(piece.to(device), form) for piece in pieces), strict=True)
    group = form.group or WHOLE_ROW
    return Codes(torch.cat(codes), form.bits, torch.cat(scales), group, torch.cat(zeros) if form.has_zeros else None)


def _round(matrix: torch.Tensor, form: Format) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    inputs = matrix.shape[1]
    group = form.group or inputs
    groups = functional.pad(matrix.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    high = groups.amax(2, keepdim=True).clamp(min=0)
    low = groups.amin(2, keepdim=True).clamp(max=0)
    if not form.has_zeros:
        high = torch.maximum(high, -low)
    if form.bits == 8:
        scales = _exact_in_any_dtype(high * (FP8_SCALE_GAIN / _FP8_LARGEST)) / FP8_SCALE_GAIN
        codes = (groups / scales).clamp_(-_FP8_LARGEST, _FP8_LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
        zeros = torch.zeros_like(scales)
    else:
        scales = _exact_in_any_dtype((high - low) / 15 if form.has_zeros else high / 7)
        zeros = (-low / scales).round().clamp(0, 15) if form.has_zeros else torch.full_like(scales, SYMMETRIC_ZERO)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
    return codes.flatten(1)[:, :inputs], scales[:, :, 0], zeros[:, :, 0]


def _exact_in_any_dtype(scales: torch.Tensor) -> torch.Tensor:
    return scales.clamp(min=_LEAST_SCALE).bfloat16().float()
