"""Work on each row by itself."""

import torch
from torch.nn import functional

from draftline.kernels.records import Norm, Stream


def lookup(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """An id outside the table gives zeros."""
    inside = (ids >= 0) & (ids < len(table))
    return table[ids * inside] * inside[:, None]


def rms_norm(rows: torch.Tensor, norm: Norm | None, dtype: torch.dtype) -> torch.Tensor:
    if norm is None:
        return rows.to(dtype)
    return functional.rms_norm(rows.float(), norm.gain.shape, norm.gain, norm.eps).to(dtype)


def norm_pair(left: torch.Tensor, right: torch.Tensor, norms: tuple[Norm, Norm] | None) -> torch.Tensor:
    """Norms two sets of rows and joins them side by side."""
    left_norm, right_norm = norms or (None, None)
    return torch.cat([rms_norm(left, left_norm, left.dtype), rms_norm(right, right_norm, left.dtype)], dim=1)


def enter(rows: torch.Tensor, norm: Norm | None, dtype: torch.dtype) -> Stream:
    residual = rows.float()
    return Stream(residual, rms_norm(residual, norm, dtype))
