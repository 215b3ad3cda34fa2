"""The GPU memory that weights take, told from shapes alone."""

import math
from collections.abc import Iterable, Sequence

import torch

from draftline.kernels.packing import WHOLE_ROW, packed_bytes
from draftline.models.files.schemes import Scheme


def weight_bytes(shapes: Iterable[tuple[str, Sequence[int]]], scheme: Scheme | None, dtype: torch.dtype) -> int:
    """`shapes` are a language model's parameters, by name."""
    total = 0
    for name, shape in shapes:
        if scheme and len(shape) > 1 and (form := scheme.format_of(name.removesuffix(".weight"))):
            outputs, group = math.prod(shape[:-1]), form.group or WHOLE_ROW
            total += packed_bytes(outputs, shape[-1], form.bits, group, form.has_zeros, dtype)
        else:
            total += math.prod(shape) * dtype.itemsize
    return total
