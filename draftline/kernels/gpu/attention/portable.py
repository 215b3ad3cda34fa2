"""The kernel in OpenAI Triton: for any GPU, dtype and head size."""

import torch
import triton
import triton.language as tl

from draftline.kernels import records
from draftline.kernels.gpu.attention import plan
from draftline.kernels.gpu.attention.segments import SPAN, first_span
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import LayerCache, Layout

PAGE = tl.constexpr(records.PAGE)
NOTHING = tl.constexpr(-1e30)
"""The maximum of no scores. Unlike -inf it can be subtracted from itself."""
_INTERPRETED_BLOCKS = 16


def launch(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float, out: torch.Tensor) -> None:
    _, heads, head_size = queries.shape
    kv_heads = cache.keys.shape[1]
    group, features = heads // kv_heads, max(triton.next_power_of_2(head_size), 16)
    step = max(min(SPAN.value, 16384 // (features * queries.itemsize)), 16)  # Depends on the model alone.
    tile_queries = min(triton.next_power_of_2(layout.runs.longest * group), 64, 16384 // (features * queries.itemsize))
    tile_queries = max(tile_queries, triton.next_power_of_2(group), 16)
    blocks = _INTERPRETED_BLOCKS
    if queries.is_cuda:
        blocks = 2 * torch.cuda.get_device_properties(queries.device).multi_processor_count
    work, _ = plan.plan_for(layout, cache, heads, features, tile_queries // group, blocks)
    ancestors = layout.tree and layout.tree.ancestors
    _attend[(work.tiles * kv_heads + 2 * blocks * queries.is_cuda,)](
        queries, cache.keys, cache.values, out, work.items, work.counters, work.partials, layout.rows.positions,
        layout.block_table, layout.visible, ancestors, scale, layout.block_table.shape[1],
        0 if ancestors is None else ancestors.shape[1], kv_heads, group, head_size, features, tile_queries, step,
        num_warps=4, num_stages=2 if tile_queries > plan.FEW_QUERIES else 3, **launch_options(queries.device),
    )  # fmt: skip


@triton.jit
def _nothing(BM: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.full((BM,), NOTHING, tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM, BLOCK_D), tl.float32)


@triton.jit
def _fold(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, part_peak: tl.tensor, part_mass: tl.tensor,
    part_total: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """If either side has seen nothing, the result is exactly the other."""
    new_peak = tl.maximum(peak, part_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(part_peak - new_peak)
    return new_peak, tl.fma(mass, old, part_mass * new), tl.fma(total, old[:, None], part_total * new[:, None])


@triton.jit
def _absorb(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    old, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    # Adding 1 puts a weight in the mantissa, in units of 2**-23, where it can be summed as an integer.
    added = tl.sum((weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000, 1).to(tl.float32) * 2.0**-23
    total = tl.dot(weights.to(values.dtype), values, total * old[:, None], input_precision="ieee")
    return new_peak, tl.fma(mass, old, added), total


@triton.jit
def _store_result(outputs: tl.tensor, mass: tl.tensor, total: tl.tensor, live: tl.tensor, D: tl.constexpr) -> None:
    features = tl.arange(0, total.shape[1])[None, :]
    result = total * (1.0 / tl.maximum(mass, 1.0))[:, None]  # The mass is at least 1, or 0 for padding.
    tl.store(outputs[:, None] + features, result, live[:, None] & (features < D))


@triton.jit
def _fold_partials(
    partials: tl.tensor, stride: tl.tensor, parts: tl.tensor, live: tl.tensor, BM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, ...]:
    AT_ONCE: tl.constexpr = max(min(64 // BM, 8192 // (BM * BLOCK_D)), 1)
    peak, mass, total = _nothing(BM, BLOCK_D)
    for start in range(0, parts, AT_ONCE):
        for step in tl.static_range(AT_ONCE):  # Unrolled, so that the loads are in flight together.
            partial, written = partials + (start + step) * stride, live & (start + step < parts)
            peak, mass, total = _fold(
                peak, mass, total,
                tl.load(partial + BLOCK_D, written, NOTHING, cache_modifier=".cg"),
                tl.load(partial + BLOCK_D + 1, written, 0.0, cache_modifier=".cg"),
                tl.load(partial[:, None] + tl.arange(0, BLOCK_D), written[:, None], 0.0, cache_modifier=".cg"),
            )  # fmt: skip
    return mass, total


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["positions"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, items: tl.tensor, counters: tl.tensor,
    partials: tl.tensor, positions: tl.tensor, block_table: tl.tensor, visible: tl.tensor, ancestors: tl.tensor,
    scale: tl.tensor, blocks: tl.tensor, PATH: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    D: tl.constexpr, BLOCK_D: tl.constexpr, BM: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    WIDTH: tl.constexpr = BLOCK_D + plan.PARTIAL_EXTRA
    within, features = tl.arange(0, BM) // GROUP, tl.arange(0, BLOCK_D)[None, :]
    wait_for_inputs(OVERLAP)
    for number in range(tl.program_id(0), tl.load(counters + plan.ITEM_COUNT) * KV_HEADS, tl.num_programs(0)):
        item, kv_head = items + number // KV_HEADS * plan.ITEM_FIELDS, number % KV_HEADS
        rows, live = tl.load(item + plan.ROW) + within, within < tl.load(item + plan.ROWS)
        heads, slot = kv_head * GROUP + tl.arange(0, BM) % GROUP, tl.load(item + plan.SLOT)
        segment, last = tl.load(item + plan.SEGMENT), tl.load(item + plan.LAST_KEY)
        root, node = tl.load(item + plan.ROOT), tl.load(item + plan.NODE)
        limits = tl.minimum(tl.load(positions + rows, live, -1), last)
        query = tl.load(queries + ((rows * HEADS + heads) * D)[:, None] + features, live[:, None] & (features < D), 0.0)

        peak, mass, total = _nothing(BM, BLOCK_D)
        while first_span(segment) * SPAN <= last:
            part_peak, part_mass, part_total = _nothing(BM, BLOCK_D)
            for start in range(first_span(segment) * SPAN, tl.minimum(first_span(segment + 1) * SPAN, last + 1), STEP):
                key_positions = start + tl.arange(0, STEP)
                stored, readable = key_positions, key_positions <= last
                if ancestors is not None:
                    on_path = readable & (key_positions > root) & (node > 0)
                    path = tl.load(ancestors + node * PATH + key_positions - root, on_path, 0)
                    stored = tl.where(on_path, root + path, key_positions)
                pages = tl.load(block_table + slot * blocks + stored // PAGE, readable, 0).to(tl.int64)
                seen = key_positions[None, :] <= limits[:, None]
                if visible is not None:
                    readable &= tl.load(visible + slot * blocks * PAGE + key_positions, readable, 0) != 0
                    seen &= readable[None, :]
                entries = (((pages * PAGE + stored % PAGE) * KV_HEADS + kv_head) * D)[:, None] + features
                step_keys = tl.load(keys + entries, readable[:, None] & (features < D), 0.0)
                step_values = tl.load(values + entries, readable[:, None] & (features < D), 0.0)
                scores = tl.dot(query, tl.trans(step_keys), input_precision="ieee") * scale
                part_peak, part_mass, part_total = _absorb(
                    part_peak, part_mass, part_total, tl.where(seen, scores, float("-inf")), step_values
                )
            peak, mass, total = _fold(peak, mass, total, part_peak, part_mass, part_total)
            segment += 1

        tile_items = tl.load(item + plan.TILE_ITEMS)
        if tile_items == 1:
            _store_result(out + (rows * HEADS + heads) * D, mass, total, live, D)
        else:
            partial = partials + ((tl.load(item + plan.PARTIAL) + within) * HEADS + heads) * WIDTH
            tl.store(partial[:, None] + features, total, live[:, None])
            tl.store(partial + BLOCK_D, peak, live)
            tl.store(partial + BLOCK_D + 1, mass, live)
            tl.debug_barrier()
            finished = counters + plan.FINISHED + tl.load(item + plan.TILE) * KV_HEADS + kv_head
            if tl.atomic_add(finished, 1, sem="acq_rel") == tile_items - 1:
                tl.store(finished, 0)  # For the next layer.
                tile_rows = tl.load(item + plan.TILE_ROWS)
                all_mass, all_total = _fold_partials(
                    partials + ((tl.load(item + plan.TILE_PARTIAL) + within) * HEADS + heads) * WIDTH,
                    tile_rows * HEADS * WIDTH, tl.load(item + plan.PARTS), within < tile_rows, BM, BLOCK_D,
                )  # fmt: skip
                outputs = out + ((tl.load(item + plan.TILE_ROW) + within) * HEADS + heads) * D
                _store_result(outputs, all_mass, all_total, within < tile_rows, D)
