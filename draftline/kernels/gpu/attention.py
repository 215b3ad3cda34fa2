"""Paged attention whose sums are cut at fixed key positions.

Each span of keys gives a partial result from scratch, and the partials are folded in order. One program
does both when there are many queries; with few, spans run side by side and a second kernel folds them.
Either way the arithmetic is the same.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels import records
from draftline.kernels.gpu.launch import launch_options, prefetch, wait_for_inputs
from draftline.kernels.records import LayerCache, Layout

PAGE = tl.constexpr(records.PAGE)
NOTHING = tl.constexpr(-1e30)
"""The maximum of no scores. Unlike -inf it can be subtracted from itself."""


class Schedule(NamedTuple):
    tile_rows: int
    splits: int
    warps: int
    stages: int


def choose_schedule(layout: Layout, group: int, kv_heads: int) -> Schedule:
    tile_rows = max(min(triton.next_power_of_2(layout.runs.longest * group), 64), triton.next_power_of_2(group), 16)
    programs = len(layout.runs.lengths) * kv_heads
    if tile_rows > 16 and (programs >= 96 or layout.runs.longest * group > 64):
        return Schedule(tile_rows, 1, 4, 3)
    if programs >= 192:
        return Schedule(tile_rows, 1, 8, 4)
    return Schedule(tile_rows, 16 if programs < 64 else 4, 4, 1)


def attend(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float) -> torch.Tensor:
    count, heads, head_size = queries.shape
    kv_heads = cache.keys.shape[1]
    group, block_d = heads // kv_heads, max(triton.next_power_of_2(head_size), 16)
    span = min(128, 16384 // (block_d * queries.itemsize))  # Depends on the model alone.
    blocks = layout.block_table.shape[1]
    max_spans = -(-blocks * records.PAGE // span)
    schedule = choose_schedule(layout, group, kv_heads)
    splits = schedule.splits if count * heads * max_spans * (block_d + 4) <= len(cache.scratch) else 1
    partials = cache.scratch if splits > 1 else None
    may_overlap = not layout.runs.cuts_now(schedule.tile_rows // group)
    tile_starts = layout.runs.tile_starts(schedule.tile_rows // group)
    nodes, depths, ancestors = layout.tree or (None, None, None)
    out = queries.new_empty(count, heads * head_size)
    _attend[(kv_heads * (len(tile_starts) - 1), splits)](
        queries, cache.keys, cache.values, out, partials, tile_starts, layout.rows.slots, layout.rows.positions,
        layout.block_table, layout.visible, nodes, depths, ancestors, scale * math.log2(math.e), blocks, max_spans,
        0 if ancestors is None else ancestors.shape[1], kv_heads, group, head_size, block_d, schedule.tile_rows, span,
        num_warps=schedule.warps, num_stages=schedule.stages, **launch_options(queries.device, may_overlap),
    )  # fmt: skip
    if partials is not None:
        _fold_partials[(count, heads)](
            partials, out, layout.rows.positions, nodes, depths, max_spans, head_size, block_d, span,
            num_warps=max(block_d // 32, 1), **launch_options(queries.device),
        )  # fmt: skip
    return out


@triton.jit
def _fold(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, span_peak: tl.tensor, span_mass: tl.tensor,
    span_total: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A span that the row sees nothing of leaves all three exactly as they are."""
    new_peak = tl.maximum(peak, span_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(span_peak - new_peak)
    return new_peak, tl.fma(mass, old, span_mass * new), tl.fma(total, old[:, None], span_total * new[:, None])


@triton.jit
def _finish(mass: tl.tensor, total: tl.tensor) -> tl.tensor:
    return total * (1.0 / tl.maximum(mass, 1.0))[:, None]  # The mass is at least 1, or 0 for padding.


@triton.jit
def _logical_positions(
    positions: tl.tensor, nodes: tl.tensor, depths: tl.tensor, rows: tl.tensor, live: tl.tensor
) -> tl.tensor:
    position = tl.load(positions + rows, live, -1)
    if nodes is not None:
        node = tl.load(nodes + rows, live, 0)
        position += tl.load(depths + node) - node
    return position


@triton.jit
def _cells(
    key_positions: tl.tensor, last: tl.tensor, table_row: tl.tensor, path: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    stored = key_positions
    if path is not None:
        root = last - depth
        on_path = (key_positions > root) & (key_positions <= last)
        stored = tl.where(on_path, root + tl.load(path + key_positions - root, on_path, 0), key_positions)
    return tl.load(table_row + stored // PAGE, key_positions <= last, 0).to(tl.int64) * PAGE + stored % PAGE


@triton.jit(do_not_specialize=["blocks", "max_spans"], do_not_specialize_on_alignment=["slots", "positions"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, partials: tl.tensor,
    tile_starts: tl.tensor, slots: tl.tensor, positions: tl.tensor, block_table: tl.tensor, visible: tl.tensor,
    nodes: tl.tensor, depths: tl.tensor, ancestors: tl.tensor, scale: tl.tensor, blocks: tl.tensor,
    max_spans: tl.tensor, PATH: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    BLOCK_D: tl.constexpr, BM: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    # Backwards, since a prompt's last rows have the most keys to read.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    first, end = tl.load(tile_starts + tile), tl.load(tile_starts + tile + 1)
    rows = first + tl.arange(0, BM) // GROUP
    live = rows < end
    query_heads = (rows * KV_HEADS + kv_head) * GROUP + tl.arange(0, BM) % GROUP
    position = _logical_positions(positions, nodes, depths, rows, live)
    last, slot = tl.max(position), tl.load(slots + first, first < end, 0)
    table_row, features = block_table + slot * blocks, tl.arange(0, BLOCK_D)
    in_head = (features < D)[None, :]
    path, depth = None, 0
    if nodes is not None:
        node = tl.load(nodes + first, first < end, 0)
        path, depth = ancestors + node * PATH, tl.load(depths + node)
    if OVERLAP:
        cells = _cells(tl.program_id(1) * SPAN + tl.arange(0, SPAN), last, table_row, path, depth)
        for line in tl.static_range(0, D, 64):
            prefetch(keys + (cells * KV_HEADS + kv_head) * D + line)
            prefetch(values + (cells * KV_HEADS + kv_head) * D + line)
    wait_for_inputs(OVERLAP)

    query = tl.load(queries + query_heads[:, None] * D + features[None, :], live[:, None] & in_head, 0.0)
    peak, mass, total = (
        tl.full((BM,), NOTHING, tl.float32),
        tl.zeros((BM,), tl.float32),
        tl.zeros((BM, BLOCK_D), tl.float32),
    )
    for span in range(tl.program_id(1), (tl.maximum(last, -1) + SPAN) // SPAN, tl.num_programs(1)):
        key_positions = span * SPAN + tl.arange(0, SPAN)
        cells = _cells(key_positions, last, table_row, path, depth)
        readable = key_positions <= last
        if visible is not None:
            readable &= tl.load(visible + slot * blocks * PAGE + key_positions, readable, 0) != 0
        entries = ((cells * KV_HEADS + kv_head) * D)[:, None] + features[None, :]
        span_keys = tl.load(keys + entries, readable[:, None] & in_head, 0.0)
        span_values = tl.load(values + entries, readable[:, None] & in_head, 0.0)
        scores = tl.dot(query, tl.trans(span_keys), input_precision="ieee") * scale
        seen = key_positions[None, :] <= position[:, None]
        if visible is not None:
            seen &= readable[None, :]
        scores = tl.where(seen, scores, float("-inf"))
        span_peak = tl.maximum(tl.max(scores, 1), NOTHING)
        weights = tl.exp2(scores - span_peak[:, None])
        # Adding 1 puts a weight in the mantissa, in units of 2**-23, where it can be summed as an integer.
        span_mass = tl.sum((weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000, 1).to(tl.float32) * 2.0**-23
        span_total = tl.dot(weights.to(span_values.dtype), span_values, input_precision="ieee")
        if partials is None:
            peak, mass, total = _fold(peak, mass, total, span_peak, span_mass, span_total)
        else:
            partial = partials + (query_heads * max_spans + span) * (BLOCK_D + 4)
            tl.store(partial[:, None] + features[None, :], span_total, live[:, None])
            tl.store(partial + BLOCK_D, span_peak, live)
            tl.store(partial + BLOCK_D + 1, span_mass, live)
    if partials is None:
        tl.store(out + query_heads[:, None] * D + features[None, :], _finish(mass, total), live[:, None] & in_head)


@triton.jit(do_not_specialize=["max_spans"], do_not_specialize_on_alignment=["positions"])
def _fold_partials(
    partials: tl.tensor, out: tl.tensor, positions: tl.tensor, nodes: tl.tensor, depths: tl.tensor,
    max_spans: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    head, features = row * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, 1), tl.arange(0, BLOCK_D)[None, :]
    spans = (tl.maximum(_logical_positions(positions, nodes, depths, row, True), -1) + SPAN) // SPAN
    wait_for_inputs(OVERLAP)
    peak, mass, total = (
        tl.full((1,), NOTHING, tl.float32),
        tl.zeros((1,), tl.float32),
        tl.zeros((1, BLOCK_D), tl.float32),
    )
    for start in range(0, spans, 12):
        for step in tl.static_range(12):  # Unrolled, so that the loads are in flight together.
            partial, written = partials + (head * max_spans + start + step) * (BLOCK_D + 4), start + step < spans
            peak, mass, total = _fold(
                peak, mass, total,
                tl.load(partial + BLOCK_D, written, NOTHING),
                tl.load(partial + BLOCK_D + 1, written, 0.0),
                tl.load(partial[:, None] + features, written, 0.0),
            )  # fmt: skip
    tl.store(out + head[:, None] * D + features, _finish(mass, total), features < D)
