"""The decoder's hot path, twice under the same names: `gpu` in OpenAI Triton, `cpu` in plain PyTorch.

`cpu` says what each function computes, and is what the tests hold `gpu` against.
"""

from importlib import import_module
from typing import Any

import torch

from draftline.errors import SetupError


def kernels_for(device: torch.device) -> Any:
    if device.type == "cpu":
        return import_module("draftline.kernels.cpu")
    try:
        return import_module("draftline.kernels.gpu")
    except ImportError as error:
        raise SetupError(f"the GPU kernels need OpenAI Triton 3.6 or later: pip install triton ({error})") from error
