"""Turns the device and dtype settings into torch's."""

import torch

import draftline_ops
from draftline.config import Settings
from draftline.errors import SetupError


def target_device(settings: Settings) -> torch.device:
    if settings.target_device == "auto":
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return _existing(settings.target_device, "target_device")


def draft_device(settings: Settings) -> torch.device:
    if settings.draft_device == "auto":
        return target_device(settings)
    return _existing(settings.draft_device, "draft_device")


def dtype_on(device: torch.device, settings: Settings) -> torch.dtype:
    if settings.dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, settings.dtype)


def use_device(device: torch.device) -> None:
    """Makes the calling thread ready to run rounds on `device`."""
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        try:
            draftline_ops.load_cuda_library()
        except draftline_ops.CudaLibraryError as error:
            raise SetupError(str(error)) from error


def _existing(name: str, setting: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise SetupError(f"{setting} is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", device.index or 0)
