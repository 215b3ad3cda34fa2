"""Tensor views of the raw addresses that the window ops take."""

import ctypes
import math
from types import SimpleNamespace

import torch


def tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """View memory that the caller owns and keeps alive."""
    if address == 0:
        raise RuntimeError("a window's address is null")
    num_bytes = math.prod(shape) * dtype.itemsize
    if device.type == "cuda":
        interface = {"shape": (num_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    else:
        raw = torch.frombuffer((ctypes.c_uint8 * num_bytes).from_address(address), dtype=torch.uint8)
    return raw.view(dtype).view(shape)
