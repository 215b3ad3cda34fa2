"""Work on each row by itself."""

import torch
from torch.nn import functional

from draftline.kernels.records import Edits, Given, Norm, Stream


def lookup(
    table: torch.Tensor, ids: torch.Tensor, edits: Edits | None = None, given: Given | None = None, scale: float = 1.0
) -> torch.Tensor:
    """An id outside the table gives zeros. `scale` is for the table's rows alone."""
    inside = (ids >= 0) & (ids < len(table))
    rows = table[ids * inside] * inside[:, None]
    rows = rows if scale == 1 else rows * scale
    if edits and (sets := edits.sets[edits.slots]).any():
        rows = edit_rows(rows, sets.long() * edits.vocab_size + ids.clamp(min=0), edits.keys, edits.rows, edits.keep)
    return rows if given is None else torch.where(given.places[:, None] >= 0, given.rows[given.places], rows)


def edit_rows(
    rows: torch.Tensor, ids: torch.Tensor, edit_ids: torch.Tensor, edits: torch.Tensor, keep: torch.Tensor
) -> torch.Tensor:
    """Applies edits, sorted by id, to the table's `rows` of `ids`."""
    index = torch.searchsorted(edit_ids, ids).clamp_(max=len(edit_ids) - 1)
    edited = (rows.float() * keep[index, None] + edits[index]).to(rows.dtype)
    return torch.where((edit_ids[index] == ids)[:, None], edited, rows)


def rms_norm(rows: torch.Tensor, norm: Norm | None, dtype: torch.dtype, is_vast: bool = False) -> torch.Tensor:
    """`is_vast` says that a row's length may pass 700,000, which the GPU's usual sum does not hold."""
    if norm is None:
        return rows.to(dtype)
    return functional.rms_norm(rows.float(), norm.gain.shape, norm.gain, norm.eps).to(dtype)


def norm_pair(left: torch.Tensor, right: torch.Tensor, norms: tuple[Norm, Norm] | None) -> torch.Tensor:
    """Norms two sets of rows and joins them side by side."""
    left_norm, right_norm = norms or (None, None)
    return torch.cat([rms_norm(left, left_norm, left.dtype), rms_norm(right, right_norm, left.dtype)], dim=1)


def gate(rows: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    return (rows * gates.float().sigmoid()).to(rows.dtype)


def enter(rows: torch.Tensor, norm: Norm | None, dtype: torch.dtype) -> Stream:
    residual = rows.float()
    return Stream(residual, rms_norm(residual, norm, dtype))
