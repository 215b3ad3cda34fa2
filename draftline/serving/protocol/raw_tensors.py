"""Floats as their bytes. A Triton tensor has one type, and float32 would double what the stages send each other."""

import torch

from draftline.errors import InvalidRequest
from draftline.serving.protocol.entries import Value, as_torch


def to_raw(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.to(dtype).contiguous().view(torch.uint8)


def from_raw(raw: Value, name: str, dtype: torch.dtype) -> torch.Tensor:
    if raw.shape[-1] % dtype.itemsize:
        raise InvalidRequest(f"{name} must have {dtype.itemsize} bytes a value, got rows of {raw.shape[-1]} bytes")
    return as_torch(raw).view(dtype)


def rows_to_raw(rows: torch.Tensor, layers: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """[1 + layers, rows, bytes]."""
    return to_raw(rows[None] if layers is None else torch.cat([rows[None], layers]), dtype)


def rows_from_raw(raw: Value, name: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    stacked = from_raw(raw, name, dtype)
    return stacked[0], stacked[1:] if len(stacked) > 1 else None
