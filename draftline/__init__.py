"""Multimodal speculative decoding on Triton Inference Server."""

from draftline import compat

__version__ = "0.1.0"

compat.install()
