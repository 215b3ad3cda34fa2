"""The kernels in plain PyTorch."""

from draftline.kernels.cpu import attention, controls, experts, history, projections, recurrence, rows, sampling

__all__ = ["attention", "controls", "experts", "history", "projections", "recurrence", "rows", "sampling"]
