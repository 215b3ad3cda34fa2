"""The kernels in plain PyTorch."""

from draftline.kernels.cpu import attention, history, projections, rows, sampling

__all__ = ["attention", "history", "projections", "rows", "sampling"]
