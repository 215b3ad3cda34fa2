"""The projection to queries, keys and values, fused with RoPE and the write to the cache."""

import torch
import triton
import triton.language as tl

from draftline.kernels import records
from draftline.kernels.gpu import fp8
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.gpu.products.product import ProductKernels, begin, launch_product, product, turned
from draftline.kernels.gpu.products.projections import linear_of_stream
from draftline.kernels.gpu.rows import cacheable, fixed_point_squares, inverse_rms
from draftline.kernels.records import AttentionInputs, LayerCache, Layout, Stream

PAGE = tl.constexpr(records.PAGE)
_WIDE_HEAD_CELLS = 512
"""Sixteen rows of a wide head would fill a block's registers, mostly with padding."""


@triton.jit
def _turns_and_cells(
    rows: tl.tensor, columns: tl.tensor, count: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    rope_rows: tl.tensor, rope_table: tl.tensor, block_table: tl.tensor, blocks: tl.tensor, D: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    live = rows < count
    position = tl.load(positions + rows, live, -1)
    block = tl.load(block_table + tl.load(slots + rows, live, 0) * blocks + position // PAGE, position >= 0, 0)
    turns = tl.load(rope_table + tl.load(rope_rows + rows, live, 0)[:, None] * D + (columns % D)[None, :])
    return turns, tl.where(position >= 0, block.to(tl.int64) * PAGE + position % PAGE, -1)


@triton.jit
def _rotate_and_store(
    tile: tl.tensor, turns: tl.tensor, cells: tl.tensor, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, Q: tl.constexpr, KV: tl.constexpr,
    centre: tl.tensor = None, SHRINK: tl.constexpr = 1.0,
) -> None:  # fmt: skip
    dtype: tl.constexpr = queries.dtype.element_ty
    rotated, plain, columns = turned(tile, turns), cacheable(tile, dtype), columns[None, :]
    result = tl.where(columns < Q + KV, rotated, plain).to(dtype)
    tl.store(queries + rows[:, None] * Q + columns, result, inside & (columns < Q))
    if keys.dtype.element_ty == tl.uint8:
        if centre is not None:
            rotated -= tl.load(centre + (columns - Q), (columns >= Q) & (columns < Q + KV), 0.0)
        result = fp8.rounded(tl.where(columns < Q + KV, rotated * SHRINK, plain))
        if dtype == tl.float16:  # Saturated keys would hide an overflow from later rows.
            is_sound = (columns >= Q + KV) | (tl.abs(rotated) < float("inf"))
            result = tl.where(is_sound, result, fp8.NAN).to(tl.uint8)
    cached, starts = inside & (cells >= 0)[:, None], cells[:, None] * KV
    tl.store(keys + starts + (columns - Q), result, cached & (columns >= Q) & (columns < Q + KV))
    tl.store(values + starts + (columns - Q - KV), result, cached & (columns >= Q + KV))


@triton.jit(do_not_specialize=["count", "blocks"], do_not_specialize_on_alignment=["slots", "positions", "rope_rows"])
def _project_qkv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, addend: tl.tensor, count: tl.tensor, squares: tl.tensor,
    eps: tl.tensor, slots: tl.tensor, positions: tl.tensor, rope_rows: tl.tensor, rope_table: tl.tensor,
    block_table: tl.tensor, blocks: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    KV: tl.constexpr, D: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = begin(weight, N, K, BM, BN, OVERLAP)
    # A small tile reads its layout while it waits; a large one has no registers to hold it that long.
    if BM <= 32:
        turns, cells = _turns_and_cells(
            rows, columns, count, slots, positions, rope_rows, rope_table, block_table, blocks, D
        )
    wait_for_inputs(OVERLAP)
    total = product(x, weight, bias, squares, eps, count, rows, columns, N, K, BK, addend)
    if BM > 32:
        turns, cells = _turns_and_cells(
            rows, columns, count, slots, positions, rope_rows, rope_table, block_table, blocks, D
        )
    inside = (rows < count)[:, None] & (columns < N)[None, :]
    _rotate_and_store(total, turns, cells, rows, columns, inside, queries, keys, values, N - 2 * KV, KV)


@triton.jit(do_not_specialize=["count", "blocks"], do_not_specialize_on_alignment=["slots", "positions", "rope_rows"])
def _finish_heads(
    heads: tl.tensor, count: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor, slots: tl.tensor,
    positions: tl.tensor, rope_rows: tl.tensor, rope_table: tl.tensor, block_table: tl.tensor, blocks: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, KV: tl.constexpr, D: tl.constexpr, centre: tl.tensor,
    SHRINK: tl.constexpr, N: tl.constexpr, BLOCK_D: tl.constexpr, BM: tl.constexpr, NORMS_VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows, features = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BLOCK_D)
    start = tl.program_id(1) * D
    columns = start + features
    inside = (rows < count)[:, None] & (features < D)[None, :]
    turns, cells = _turns_and_cells(
        rows, columns, count, slots, positions, rope_rows, rope_table, block_table, blocks, D
    )
    if key_gain is not None:
        gain = tl.load(query_gain + features % D) if start < N - 2 * KV else tl.load(key_gain + features % D)
        if NORMS_VALUES:
            gain = tl.where(start < N - KV, gain, 1.0)
    wait_for_inputs(OVERLAP)
    head = tl.load(heads + rows[:, None] * N + columns[None, :], inside, 0.0)
    if key_gain is not None and start < (N if NORMS_VALUES else N - KV):
        head = head * inverse_rms(tl.sum(fixed_point_squares(head), 1), eps, D)[:, None] * gain[None, :]
    _rotate_and_store(head, turns, cells, rows, columns, inside, queries, keys, values, N - 2 * KV, KV, centre, SHRINK)


_PROJECT_QKV = ProductKernels(_project_qkv, "project_qkv")


def project_qkv(stream: Stream, inputs: AttentionInputs, layout: Layout, cache: LayerCache) -> torch.Tensor:
    count, width = len(stream.values), inputs.qkv.outputs
    _, kv_heads, head_size = cache.keys.shape
    queries = stream.values.new_empty(count, width // head_size - 2 * kv_heads, head_size)
    destination = (
        *layout.rows[:3], layout.rope_table, layout.block_table, layout.block_table.shape[1],
        queries, fp8.as_codes(cache.keys), fp8.as_codes(cache.values), kv_heads * head_size, head_size,
    )  # fmt: skip
    norms = inputs.query_norm and inputs.key_norm and (inputs.query_norm.gain, *inputs.key_norm)
    if not norms and cache.keys.dtype != records.FP8:
        # The wide kernel turns four features at a time.
        kernels = _PROJECT_QKV._replace(may_be_wide=head_size % 4 == 0)
        launch_product(kernels, stream.values, inputs.qkv, stream.squares, stream.eps, *destination)
        return queries
    # A norm over a head needs the whole head, which a narrow tile does not hold. FP8 is rounded here too, which
    # spares every product's kernel a second form.
    heads = linear_of_stream(stream, inputs.qkv)
    block = triton.next_power_of_2(head_size)
    tile_rows = 16 if block <= 128 else max(_WIDE_HEAD_CELLS // block, 1)
    _finish_heads[(triton.cdiv(count, tile_rows), width // head_size)](
        heads, count, *(norms or (None, None, 0.0)), *destination, cache.key_range.centre, 1 / cache.key_range.scale,
        width, block, tile_rows, inputs.norms_values, **launch_options(heads.device),
    )  # fmt: skip
    return queries
