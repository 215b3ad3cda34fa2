"""Turns the device and dtype settings into torch's."""

import ctypes
import logging
from functools import cache

import torch

import draftline_ops
from draftline.config import Settings
from draftline.errors import SetupError

_OLDEST_DRIVERS = {12: 525, 13: 580}
"""By the major version of CUDA."""
_DRIVER_MISMATCHES = (803, 804)
"""What `cuInit` returns when the driver's library is not the one for the kernel's module."""


def target_device(settings: Settings) -> torch.device:
    if settings.target_device == "auto":
        return torch.device("cuda", 0) if _has_gpu() else torch.device("cpu")
    return _existing(settings.target_device, "target_device")


def draft_device(settings: Settings) -> torch.device:
    if settings.draft_device == "auto":
        return target_device(settings)
    return _existing(settings.draft_device, "draft_device")


def dtype_on(device: torch.device, settings: Settings) -> torch.dtype:
    if settings.dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, settings.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cache_dtype_name(device: torch.device, settings: Settings) -> str:
    asked = settings.engine.kv_cache_dtype
    return dtype_name(dtype_on(device, settings)) if asked == "auto" else asked


def use_device(device: torch.device) -> None:
    """Makes the calling thread ready to run rounds on `device`."""
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        try:
            draftline_ops.load_cuda_library()
        except draftline_ops.CudaLibraryError as error:
            raise SetupError(str(error)) from error


@cache
def _has_gpu() -> bool:
    """torch gives the same False for no GPU and for one that it cannot use, so the driver is asked which it is."""
    if torch.cuda.is_available():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    status, version = driver.cuInit(0), ctypes.c_int()
    if status and status not in _DRIVER_MISMATCHES:
        return False
    if torch.version.cuda is None:
        logging.getLogger(__name__).warning("this host has a GPU, but torch %s is built for CPUs", torch.__version__)
        return False
    driver.cuDriverGetVersion(ctypes.byref(version))
    needed, offered = int(torch.version.cuda.partition(".")[0]), f"{version.value // 1000}.{version.value % 1000 // 10}"
    if status:
        cause = f"the NVIDIA driver's library does not match its kernel module (CUDA error {status}); update or reboot"
    elif version.value // 1000 < needed:
        wanted = f"driver {_OLDEST_DRIVERS[needed]} or newer" if needed in _OLDEST_DRIVERS else "a newer driver"
        cause = (
            f"the NVIDIA driver is too old: it supports CUDA {offered}, and torch is built for {torch.version.cuda}; "
            f"install {wanted}, or a torch for CUDA {offered}"
        )
    else:
        cause = f"torch, built for CUDA {torch.version.cuda}, cannot use this host's GPU (driver for CUDA {offered})"
    raise SetupError(f"{cause}. To do without the GPU, choose the device `cpu`")


def _existing(name: str, setting: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count() if _has_gpu() else 0
    if (device.index or 0) >= count:
        raise SetupError(f"{setting} is {name}, but torch sees {count} GPUs")
    return torch.device("cuda", device.index or 0)
