"""Kernels with one program per row, and so one shape whatever the batch."""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import Edits, Given, Norm, Stream

# Squares are summed in fixed point. This resolves far below any norm's epsilon and holds sums to 5e11.
SQUARE_UNIT = tl.constexpr(2.0**24)
FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def fixed_point_squares(values: tl.tensor) -> tl.tensor:
    return (values * values * SQUARE_UNIT + 0.5).to(tl.int64)


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares.to(tl.float32) * (1.0 / (SQUARE_UNIT * WIDTH)) + eps)


@triton.jit
def levelled(row: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For rows of any size. Floats will do only where a program has one whole row, and so always the same order."""
    return row * tl.rsqrt(tl.sum(row * row) * (1.0 / WIDTH) + eps)


@triton.jit
def cacheable(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Keeps attention's values finite in float16, since a row that must not see one still weighs it by 0.

    Nothing else saturates: an overflow must reach the logits, and it reaches those of later rows through the keys.
    """
    if dtype == tl.float16:
        values = tl.where(values > -FLOAT16_MAX, tl.minimum(values, FLOAT16_MAX), -FLOAT16_MAX)
    return values


@triton.jit
def _first_at_least(keys: tl.tensor, count: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Or the last of the ascending `keys`, if none is."""
    low, high = tl.zeros((), tl.int32), count - 1
    while low < high:
        middle = (low + high) // 2
        is_before = tl.load(keys + middle) < key
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low


@triton.jit(do_not_specialize=["edit_count"], do_not_specialize_on_alignment=["ids", "slots", "given_places"])
def _lookup(
    table: tl.tensor, ids: tl.tensor, slots: tl.tensor, edit_sets: tl.tensor, edit_keys: tl.tensor,
    edit_rows: tl.tensor, edit_keep: tl.tensor, key_stride: tl.tensor, edit_count: tl.tensor, given_places: tl.tensor,
    given_rows: tl.tensor, out: tl.tensor, SCALE: tl.constexpr, VOCAB: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    token = tl.load(ids + row).to(tl.int64)
    embedded = tl.load(table + token * WIDTH + columns, (columns < WIDTH) & (token >= 0) & (token < VOCAB), 0.0)
    if SCALE != 1:
        embedded = (embedded.to(tl.float32) * SCALE).to(out.dtype.element_ty)
    if slots is not None:
        edit_set = tl.load(edit_sets + tl.load(slots + row))
        if edit_set != 0:
            key = edit_set.to(tl.int64) * key_stride + tl.maximum(token, 0)
            edit = _first_at_least(edit_keys, edit_count, key).to(tl.int64)
            if tl.load(edit_keys + edit) == key:
                added = tl.load(edit_rows + edit * WIDTH + columns, columns < WIDTH, 0.0)
                embedded = (embedded.to(tl.float32) * tl.load(edit_keep + edit) + added).to(out.dtype.element_ty)
    if given_places is not None:
        place = tl.load(given_places + row).to(tl.int64)
        if place >= 0:
            embedded = tl.load(given_rows + place * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + row * WIDTH + columns, embedded, columns < WIDTH)


def lookup(
    table: torch.Tensor, ids: torch.Tensor, edits: Edits | None = None, given: Given | None = None, scale: float = 1.0
) -> torch.Tensor:
    vocab, width = table.shape
    out = table.new_empty(len(ids), width)
    editing = (*edits, len(edits.keys)) if edits else (None,) * 5 + (0, 0)
    # Every pass starts here, after its layout is written: this barrier lets later kernels read it early.
    options = launch_options(table.device, overlap=False)
    _lookup[(len(ids),)](
        table,
        ids,
        *editing,
        *(given or (None, None)),
        out,
        scale,
        vocab,
        width,
        triton.next_power_of_2(width),
        **options,
    )
    return out


@triton.jit
def store_normed(
    source: tl.tensor, gain: tl.tensor, eps: tl.tensor, destination: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, IS_VAST: tl.constexpr = False, IS_CACHED: tl.constexpr = False,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    values = tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32)
    if gain is not None:
        weights = tl.load(gain + columns, columns < WIDTH, 0.0)
        if IS_VAST:
            values = levelled(values, eps, WIDTH) * weights
        else:
            values = values * inverse_rms(tl.sum(fixed_point_squares(values)), eps, WIDTH) * weights
    if IS_CACHED:
        values = cacheable(values, destination.dtype.element_ty)
    tl.store(destination + columns, values, columns < WIDTH)


@triton.jit
def _rms_norm(
    rows: tl.tensor, gain: tl.tensor, eps: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    IS_VAST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * WIDTH
    wait_for_inputs(OVERLAP)
    store_normed(rows + start, gain, eps, out + start, WIDTH, BLOCK, IS_VAST)


def rms_norm(rows: torch.Tensor, norm: Norm | None, dtype: torch.dtype, is_vast: bool = False) -> torch.Tensor:
    if norm is None:
        return rows.to(dtype)
    width = rows.shape[-1]
    out = torch.empty_like(rows, dtype=dtype)
    block = triton.next_power_of_2(width)
    _rms_norm[(rows.numel() // width,)](rows, *norm, out, width, block, is_vast, **launch_options(rows.device))
    return out


@triton.jit
def _norm_pair(
    left: tl.tensor, left_gain: tl.tensor, right: tl.tensor, right_gain: tl.tensor, eps: tl.tensor, out: tl.tensor,
    zeros: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    wait_for_inputs(OVERLAP)
    if tl.program_id(1) == 0:
        store_normed(left + row * WIDTH, left_gain, eps, out + 2 * row * WIDTH, WIDTH, BLOCK)
        tl.store(zeros + row, 0)
    else:
        store_normed(right + row * WIDTH, right_gain, eps, out + (2 * row + 1) * WIDTH, WIDTH, BLOCK)


def norm_pair_with_zeros(
    left: torch.Tensor, right: torch.Tensor, norms: tuple[Norm, Norm] | None
) -> tuple[torch.Tensor, torch.Tensor]:
    count, width = left.shape
    (left_gain, eps), (right_gain, _) = norms or ((None, 0.0), (None, 0.0))
    out, zeros = left.new_empty(count, 2 * width), left.new_empty(count, dtype=torch.int64)
    _norm_pair[(count, 2)](
        left, left_gain, right, right_gain, eps, out, zeros,
        width, triton.next_power_of_2(width), **launch_options(left.device),
    )  # fmt: skip
    return out, zeros


def norm_pair(left: torch.Tensor, right: torch.Tensor, norms: tuple[Norm, Norm] | None) -> torch.Tensor:
    return norm_pair_with_zeros(left, right, norms)[0]


@triton.jit
def _enter(
    rows: tl.tensor, gain: tl.tensor, residual: tl.tensor, values: tl.tensor, squares: tl.tensor, zeros: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    cells, inside = row * WIDTH + columns, columns < WIDTH
    wait_for_inputs(OVERLAP)
    entering = tl.load(rows + cells, inside, 0.0).to(tl.float32)
    tl.store(residual + cells, entering, inside)
    if gain is not None:
        tl.store(squares + row, tl.sum(fixed_point_squares(entering)))
        entering *= tl.load(gain + columns, inside, 0.0)
    tl.store(values + cells, entering, inside)
    tl.store(zeros + row, 0)


def enter(rows: torch.Tensor, norm: Norm | None, dtype: torch.dtype) -> Stream:
    count, width = rows.shape
    squares = rows.new_empty(count, dtype=torch.int64)
    stream = empty_stream(count, width, dtype, squares, norm)
    _enter[(count,)](
        rows, norm and norm.gain, stream.residual, stream.values, squares, stream.zeros,
        width, triton.next_power_of_2(width), **launch_options(rows.device),
    )  # fmt: skip
    return stream


def empty_stream(count: int, width: int, dtype: torch.dtype, squares: torch.Tensor, norm: Norm | None) -> Stream:
    residual = squares.new_empty((count, width), dtype=torch.float32)
    values = squares.new_empty((count, width), dtype=dtype)
    return Stream(residual, values, squares if norm else None, norm.eps if norm else 0.0, torch.empty_like(squares))
