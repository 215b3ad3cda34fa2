"""Multimodal speculative decoding on Triton Inference Server."""
