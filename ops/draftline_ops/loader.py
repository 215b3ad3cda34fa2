"""Loads the CUDA kernels into this process."""

from functools import cache
from pathlib import Path

import torch

from draftline_ops.build import CudaLibraryError, build_library, visible_archs


@cache
def load_cuda_library() -> Path:
    """Register the CUDA kernels, building them first if the cache lacks them. Returns the library's path."""
    if not torch.cuda.is_available():
        raise CudaLibraryError(
            f"The CUDA ops need a GPU, and torch {torch.__version__} sees none. "
            "Install a CUDA build of PyTorch and check the driver with nvidia-smi, or run on the CPU."
        )
    library = build_library(visible_archs())
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise CudaLibraryError(
            f"Cannot load the CUDA ops: {error.__cause__ or error}. "
            f"Delete {library} and run `python -m draftline_ops` on this host to rebuild it."
        ) from error
    return library
