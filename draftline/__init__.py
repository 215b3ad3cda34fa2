"""Multimodal speculative decoding on Triton Inference Server."""

from draftline import compat

compat.install()
