"""Lets the three processes of the split placement work on one batch state."""

import ctypes
import mmap
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch

from draftline.errors import SetupError
from draftline.rounds.graphs import undisturbed

_LAZY_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def create_buffer(size: int, device: torch.device) -> tuple[torch.Tensor, str]:
    """Returns zeroed memory and a handle for `open_buffer`. It goes with its processes, however they end."""
    if device.type == "cpu":
        # Through libc, since conda's Pythons lack os.memfd_create.
        descriptor = ctypes.CDLL(None).memfd_create(b"draftline-batch-state", 1)  # MFD_CLOEXEC
        os.ftruncate(descriptor, size)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return open_buffer(path, size, device), path
    address, handle = ctypes.c_uint64(), _IpcHandle()
    _driver(device, "cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    _driver(device, "cuMemsetD8_v2", address, 0, ctypes.c_size_t(size))
    _driver(device, "cuIpcGetMemHandle", ctypes.byref(handle), address)
    return _as_tensor(address.value, size, device), bytes(handle).hex()


def open_buffer(handle: str, size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        with Path(handle).open("r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    address, opened = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
    _driver(device, "cuIpcOpenMemHandle_v2", ctypes.byref(address), opened, _LAZY_PEER_ACCESS)
    return _as_tensor(address.value, size, device)


@cache
def libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(device: torch.device, function: str, *arguments: Any) -> None:
    with undisturbed(), torch.cuda.device(device):
        torch.cuda.synchronize()  # Also makes the device's context current on this thread.
        if status := getattr(libcuda(), function)(*arguments):
            raise SetupError(
                f"cannot share GPU memory between Triton's processes ({function} returned {status}); "
                "free some GPU memory, or serve with --colocate"
            )


def _as_tensor(address: int, size: int, device: torch.device) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(type("DeviceMemory", (), {"__cuda_array_interface__": interface})(), device=device)
