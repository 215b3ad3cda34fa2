"""Argument checks for the references. csrc/checks.h gives the kernels the same rules and messages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INT32 = (torch.int32,)
INT64 = (torch.int64,)


@dataclass(frozen=True)
class AtLeast:
    """A dimension that may be longer than the op needs."""

    size: int

    def __repr__(self) -> str:
        return f">={self.size}"


def check_range(name: str, value: int, low: int, high: int = 2**31 - 2) -> None:
    if not low <= value <= high:
        raise RuntimeError(f"{name} must be in {low}..{high}, got {value}")


def check_values(name: str, values: Sequence[int], low: int, high: int) -> None:
    for value in values:
        check_range(f"each of {name}", value, low, high)


def check_batch(num_drafts: int, batch_size: int, num_context: int) -> None:
    check_range("numMTPModules", num_drafts, 0)
    check_range("batchSize", batch_size, 0)
    check_range("numContextRequest", num_context, 0, batch_size)


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | AtLeast],
    device: torch.device,
    *,
    strided_rows: bool = False,
) -> None:
    if tensor.device != device:
        raise RuntimeError(f"{name} must be on the same device as the other tensors")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(_dtype_name, dtypes))
        raise RuntimeError(f"{name} must have dtype {wanted}, got {_dtype_name(tensor.dtype)}")
    if not _shape_fits(tensor.shape, shape):
        raise RuntimeError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if not (tensor.is_contiguous() or (strided_rows and tensor.stride(-1) == 1)):
        raise RuntimeError(f"{name} must be contiguous" + (" within a row" if strided_rows else ""))


def _shape_fits(actual: Sequence[int], wanted: Sequence[int | AtLeast]) -> bool:
    # Any tensor without rows may stand for an absent kind of request.
    if actual and actual[0] == 0 and wanted[0] == 0:
        return True
    return len(actual) == len(wanted) and all(
        size >= want.size if isinstance(want, AtLeast) else size == want
        for size, want in zip(actual, wanted, strict=True)
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
