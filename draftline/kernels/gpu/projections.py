"""Matrix products with their neighbours fused in, which leaves four for a decoder layer."""

from typing import Any

import torch
import triton
import triton.language as tl

from draftline.kernels import records
from draftline.kernels.gpu import tiles
from draftline.kernels.gpu.launch import launch_options, prefetch, wait_for_inputs
from draftline.kernels.gpu.rows import empty_stream, fixed_point_squares, inverse_rms, narrow, norm_pair_with_zeros
from draftline.kernels.records import AttentionInputs, LayerCache, Layout, Linear, Norm, Stream

PAGE = tl.constexpr(records.PAGE)


def _launch(kernel: Any, rows: torch.Tensor, layer: Linear, *arguments: Any) -> None:
    """Few rows go to the kernel's twin in CUDA, which has the same name, arguments and bits."""
    count = len(rows)
    if thin_tile := tiles.choose_thin_tile(count, layer.weight):
        getattr(torch.ops.draftline, f"thin{kernel.__name__}").default(rows, *layer, *thin_tile, *arguments)
        return
    width, depth = layer.weight.shape
    tile = tiles.choose_tile(count, layer.weight)
    # Row tiles vary fastest, so that programs which share weights run together.
    grid = (-(-count // tile.rows), -(-width // tile.columns))
    kernel[grid](
        rows, *layer, count, *arguments, width, depth, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(rows.device),
    )  # fmt: skip


@triton.jit
def _begin(weight, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr):
    """Returns the program's rows and columns, with its first weights on their way to L2."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    if OVERLAP and BM <= 64:
        lines = tl.minimum(tl.arange(0, 1024 // BN) * 64, K - 1)
        prefetch(weight + tl.minimum(columns, N - 1).to(tl.int64)[:, None] * K + lines[None, :])
    return rows, columns


@triton.jit
def _product(
    x, weight, bias, squares, eps, count, rows, columns, N: tl.constexpr, K: tl.constexpr, BK: tl.constexpr
):  # fmt: skip
    """The tile of x @ weight.T + bias in float32, x being divided by its root mean square if that is due."""
    steps = tl.arange(0, BK)
    live = rows < count
    if squares is not None:
        row_squares = tl.load(squares + rows, live, 0)
    left = x + rows[:, None] * K + steps[None, :]
    right = weight + tl.minimum(columns, N - 1).to(tl.int64)[None, :] * K + steps[:, None]
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, K, BK):
        if K % BK == 0:
            a, b = tl.load(left + start, live[:, None], 0.0), tl.load(right + start)
        else:
            inside = steps < K - start
            a = tl.load(left + start, live[:, None] & inside[None, :], 0.0)
            b = tl.load(right + start, inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if squares is not None:
        total *= inverse_rms(row_squares, eps, K)[:, None]
    if bias is not None:
        total += tl.load(bias + columns, columns < N, 0.0)[None, :]
    return total


@triton.jit
def _pairs(tile):
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit(do_not_specialize=["count"])
def _linear(
    x, weight, bias, count, squares, eps, out,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows, columns = _begin(weight, N, K, BM, BN, OVERLAP)
    wait_for_inputs(OVERLAP)
    total = _product(x, weight, bias, squares, eps, count, rows, columns, N, K, BK)
    inside = (rows < count)[:, None] & (columns < N)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * N + columns[None, :], total, inside)


def linear(rows: torch.Tensor, layer: Linear, out: torch.Tensor | None = None) -> torch.Tensor:
    out = rows.new_empty(len(rows), len(layer.weight)) if out is None else out
    _launch(_linear, rows, layer, None, 0.0, out)
    return out


@triton.jit(do_not_specialize=["count"])
def _gated(
    x, weight, bias, count, squares, eps, out,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows, columns = _begin(weight, N, K, BM, BN, OVERLAP)
    wait_for_inputs(OVERLAP)
    gate, up = _pairs(_product(x, weight, bias, squares, eps, count, rows, columns, N, K, BK))
    halves = tl.program_id(1) * (BN // 2) + tl.arange(0, BN // 2)
    inside = (rows < count)[:, None] & (halves < N // 2)[None, :]
    activated = narrow(gate * tl.sigmoid(gate) * up, out.dtype.element_ty)
    tl.store(out + rows[:, None] * (N // 2) + halves[None, :], activated, inside)


def gated(stream: Stream, layer: Linear) -> torch.Tensor:
    out = stream.values.new_empty(len(stream.values), len(layer.weight) // 2)
    _launch(_gated, stream.values, layer, stream.squares, stream.eps, out)
    return out


@triton.jit(do_not_specialize=["count"])
def _add_projection(
    x, weight, bias, count, old_residual, gain, residual, values, squares, zeros,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows, columns = _begin(weight, N, K, BM, BN, OVERLAP)
    cells = rows[:, None] * N + columns[None, :]
    inside = (rows < count)[:, None] & (columns < N)[None, :]
    if gain is not None:
        gains = tl.load(gain + columns, columns < N, 0.0)
    wait_for_inputs(OVERLAP)
    total = _product(x, weight, bias, None, 0.0, count, rows, columns, N, K, BK)
    if old_residual is not None:
        total += tl.load(old_residual + cells, inside, 0.0)
    tl.store(residual + cells, total, inside)
    if gain is not None:
        part = tl.sum(fixed_point_squares(tl.where(inside, total, 0.0)), 1)
        tl.atomic_add(squares + rows, part, rows < count, sem="relaxed")
        total *= gains[None, :]
    tl.store(values + cells, narrow(total, values.dtype.element_ty), inside)
    tl.store(zeros + rows, 0, (rows < count) & (tl.program_id(1) == 0))


def _project_into(
    residual: torch.Tensor | None, zeros: torch.Tensor, rows: torch.Tensor, layer: Linear, norm: Norm | None
) -> Stream:
    out = empty_stream(len(rows), len(layer.weight), rows.dtype, zeros, norm)
    _launch(_add_projection, rows, layer, residual, norm and norm.gain, out.residual, out.values, zeros, out.zeros)
    return out


def add_projection(stream: Stream, rows: torch.Tensor, layer: Linear, next_norm: Norm | None) -> Stream:
    assert stream.zeros is not None
    return _project_into(stream.residual, stream.zeros, rows, layer, next_norm)


def project_pair(
    left: torch.Tensor, right: torch.Tensor, norms: tuple[Norm, Norm] | None, layer: Linear, next_norm: Norm | None
) -> Stream:
    joined, zeros = norm_pair_with_zeros(left, right, norms)
    return _project_into(None, zeros, joined, layer, next_norm)


@triton.jit
def _turns_and_cells(
    rows, columns, count, slots, positions, rope_rows, rope_table, block_table, blocks, D: tl.constexpr
):
    live = rows < count
    position = tl.load(positions + rows, live, -1)
    block = tl.load(block_table + tl.load(slots + rows, live, 0) * blocks + position // PAGE, position >= 0, 0)
    turns = tl.load(rope_table + tl.load(rope_rows + rows, live, 0)[:, None] * D + (columns % D)[None, :])
    return turns, tl.where(position >= 0, block.to(tl.int64) * PAGE + position % PAGE, -1)


@triton.jit
def _rotate_and_store(
    tile, turns, cells, rows, columns, inside, queries, keys, values, Q: tl.constexpr, KV: tl.constexpr
):
    first, second = _pairs(tile)
    cosine, sine = _pairs(turns)
    turned = tl.reshape(tl.join(first * cosine - second * sine, second * cosine + first * sine), tile.shape)
    columns = columns[None, :]
    result = tl.where(columns < Q + KV, turned, tile).to(queries.dtype.element_ty)
    tl.store(queries + rows[:, None] * Q + columns, result, inside & (columns < Q))
    cached, starts = inside & (cells >= 0)[:, None], cells[:, None] * KV
    tl.store(keys + starts + (columns - Q), result, cached & (columns >= Q) & (columns < Q + KV))
    tl.store(values + starts + (columns - Q - KV), result, cached & (columns >= Q + KV))


@triton.jit(do_not_specialize=["count", "blocks"], do_not_specialize_on_alignment=["slots", "positions", "rope_rows"])
def _project_qkv(
    x, weight, bias, count, squares, eps,
    slots, positions, rope_rows, rope_table, block_table, blocks, queries, keys, values,
    KV: tl.constexpr, D: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows, columns = _begin(weight, N, K, BM, BN, OVERLAP)
    # A small tile reads its layout while it waits; a large one has no registers to hold it that long.
    if BM <= 32:
        turns, cells = _turns_and_cells(
            rows, columns, count, slots, positions, rope_rows, rope_table, block_table, blocks, D
        )
    wait_for_inputs(OVERLAP)
    total = _product(x, weight, bias, squares, eps, count, rows, columns, N, K, BK)
    if BM > 32:
        turns, cells = _turns_and_cells(
            rows, columns, count, slots, positions, rope_rows, rope_table, block_table, blocks, D
        )
    inside = (rows < count)[:, None] & (columns < N)[None, :]
    _rotate_and_store(total, turns, cells, rows, columns, inside, queries, keys, values, N - 2 * KV, KV)


@triton.jit(do_not_specialize=["count", "blocks"], do_not_specialize_on_alignment=["slots", "positions", "rope_rows"])
def _norm_heads(
    heads, count, query_gain, key_gain, eps,
    slots, positions, rope_rows, rope_table, block_table, blocks, queries, keys, values,
    KV: tl.constexpr, D: tl.constexpr,
    N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows, features = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, BLOCK_D)
    start = tl.program_id(1) * D
    columns = start + features
    inside = (rows < count)[:, None] & (features < D)[None, :]
    turns, cells = _turns_and_cells(
        rows, columns, count, slots, positions, rope_rows, rope_table, block_table, blocks, D
    )
    gain = tl.load(query_gain + features % D) if start < N - 2 * KV else tl.load(key_gain + features % D)
    wait_for_inputs(OVERLAP)
    head = tl.load(heads + rows[:, None] * N + columns[None, :], inside, 0.0)
    if start < N - KV:
        head = head * inverse_rms(tl.sum(fixed_point_squares(head), 1), eps, D)[:, None] * gain[None, :]
    _rotate_and_store(head, turns, cells, rows, columns, inside, queries, keys, values, N - 2 * KV, KV)


def project_qkv(stream: Stream, inputs: AttentionInputs, layout: Layout, cache: LayerCache) -> torch.Tensor:
    count, width = len(stream.values), len(inputs.qkv.weight)
    _, kv_heads, head_size = cache.keys.shape
    queries = stream.values.new_empty(count, width // head_size - 2 * kv_heads, head_size)
    destination = (
        *layout.rows[:3], layout.rope_table, layout.block_table, layout.block_table.shape[1],
        queries, cache.keys, cache.values, kv_heads * head_size, head_size,
    )  # fmt: skip
    if not (inputs.query_norm and inputs.key_norm):
        _launch(_project_qkv, stream.values, inputs.qkv, stream.squares, stream.eps, *destination)
        return queries
    # A norm over a head needs the whole head, which a narrow tile does not hold.
    heads = stream.residual.new_empty(count, width)
    _launch(_linear, stream.values, inputs.qkv, stream.squares, stream.eps, heads)
    _norm_heads[(triton.cdiv(count, 16), width // head_size)](
        heads, count, inputs.query_norm.gain, *inputs.key_norm, *destination,
        width, triton.next_power_of_2(head_size), **launch_options(heads.device),
    )  # fmt: skip
    return queries
