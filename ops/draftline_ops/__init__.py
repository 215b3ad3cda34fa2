"""Speculative-decoding ops. Importing this package registers them under torch.ops.trtllm."""

from draftline_ops.build import CudaLibraryError
from draftline_ops.loader import load_cuda_library
from draftline_ops.registration import (
    accept_greedy,
    accept_relaxed,
    extract_tree_tokens,
    prepare_drafter_inputs,
    update_windows,
)

__all__ = [
    "CudaLibraryError",
    "accept_greedy",
    "accept_relaxed",
    "extract_tree_tokens",
    "load_cuda_library",
    "prepare_drafter_inputs",
    "update_windows",
]
