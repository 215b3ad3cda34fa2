"""The kernel in OpenAI Triton: for any GPU, dtype and head size."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels import records
from draftline.kernels.gpu import fp8
from draftline.kernels.gpu.attention import plan
from draftline.kernels.gpu.attention.segments import SPAN, first_span
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import LayerCache, Layout

PAGE = tl.constexpr(records.PAGE)
NOTHING = tl.constexpr(-1e30)
"""The maximum of no scores. Unlike -inf it can be subtracted from itself."""


class Tile(NamedTuple):
    queries: int
    keys: int
    """Taken at once. It decides the last bits, and so depends on the model alone."""
    warps: int
    stages: int


def choose_tile(wanted_queries: int, group: int, features: int, itemsize: int, roomy_keys: int) -> Tile:
    """Where a block has much shared memory, it takes `roomy_keys` keys of a large head at once."""
    line, wanted = features * itemsize, max(triton.next_power_of_2(wanted_queries), 16)
    if roomy_keys and itemsize == 2 and features >= 256:
        if roomy_keys == 32 and wanted <= 32 and group <= 16:  # Two small tiles beat one of 32 queries.
            return Tile(16, roomy_keys, 8, 5)
        queries = min(wanted, 65536 // line)
        return Tile(queries, roomy_keys, 8, 3 if queries == 16 and features == 256 else 2)
    queries = max(min(wanted, 64, 16384 // line), triton.next_power_of_2(group), 16)
    keys = min(max(16384 // line, 64 // itemsize), SPAN.value)
    return Tile(queries, keys, 8 if queries * features > 8192 else 4, 2 if queries > 32 or line > 512 else 3)


@cache
def _processors_and_room(device: torch.device) -> tuple[int, bool]:
    if device.type == "cpu":  # Triton's interpreter.
        return 8, False
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return properties.multi_processor_count, shared_bytes >= 220 * 1024


def launch(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float, out: torch.Tensor) -> None:
    heads, (_, kv_heads, key_size), value_size = queries.shape[1], cache.keys.shape, cache.values.shape[2]
    features = _padded(value_size)
    # A group whose results would not fit in a block's registers is taken in parts, as if each had a KV head.
    # So is a plain decoding row's, of a wide head: more blocks share its reads, and each has less to fold.
    most_heads = 16 if features >= 512 and layout.runs.longest == 1 else min(max(16384 // features, 16), 64)
    # A lone sequence's latents are one KV head, which would leave nearly all processors idle.
    is_spread = value_size < key_size and layout.runs.most_runs == 1 and len(queries) <= 8
    most_heads = 4 if is_spread else most_heads
    group = max(size for size in range(1, most_heads + 1) if heads // kv_heads % size == 0)
    processors, has_room = _processors_and_room(queries.device)
    cached = key_size + (value_size == key_size) * value_size
    roomy_keys = has_room * (64 if cached <= 576 else 32 if cached <= 1024 else 0)
    wanted = min(layout.runs.longest * group, 16) if is_spread else layout.runs.longest * group
    tile = choose_tile(wanted, group, features, queries.itemsize, roomy_keys)
    fold = (triton.next_power_of_2(wanted), 16384) if is_spread else (tile.queries, 8192)
    resident = 8 // tile.warps * processors
    blocks = plan.Blocks(features, tile.queries // group, resident)
    work, _ = plan.plan_for(layout, cache.scratch, heads, heads // group, blocks)
    ancestors, is_latent = layout.tree and layout.tree.ancestors, value_size < key_size
    _attend[(work.tiles * heads // group + 2 * resident * queries.is_cuda,)](
        queries, fp8.readable(cache.keys), None if is_latent else fp8.readable(cache.values), out, work.items,
        work.counters, work.partials, work.first_keys, work.last_keys, layout.block_table, layout.visible, ancestors,
        scale, layout.block_table.shape[1],
        0 if ancestors is None else ancestors.shape[1], heads, kv_heads, group, key_size, value_size, features,
        _padded(key_size - value_size), tile.queries, tile.keys, *fold, num_warps=tile.warps, num_stages=tile.stages,
        **launch_options(queries.device),
    )  # fmt: skip


def _padded(features: int) -> int:
    return max(triton.next_power_of_2(features), 16)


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
    partials: tl.tensor, parts: tl.tensor, live: tl.tensor, BM: tl.constexpr, BLOCK_D: tl.constexpr, CELLS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    AT_ONCE: tl.constexpr = max(min(64 // BM, CELLS // (BM * BLOCK_D)), 1)
    peak, mass, total = _nothing(BM, BLOCK_D)
    for start in range(0, parts, AT_ONCE):
        for step in tl.static_range(AT_ONCE):  # Unrolled, so that the loads are in flight together.
            partial, written = partials + (start + step) * (BLOCK_D + plan.PARTIAL_EXTRA), live & (start + step < parts)
            peak, mass, total = _fold(
                peak, mass, total,
                tl.load(partial + BLOCK_D, written, NOTHING, cache_modifier=".cg"),
                tl.load(partial + BLOCK_D + 1, written, 0.0, cache_modifier=".cg"),
                tl.load(partial[:, None] + tl.arange(0, BLOCK_D), written[:, None], 0.0, cache_modifier=".cg"),
            )  # fmt: skip
    return mass, total


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["last_keys"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, items: tl.tensor, counters: tl.tensor,
    partials: tl.tensor, first_keys: tl.tensor, last_keys: tl.tensor, block_table: tl.tensor, visible: tl.tensor,
    ancestors: tl.tensor, scale: tl.tensor, blocks: tl.tensor, PATH: tl.constexpr, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_REST: tl.constexpr, BM: tl.constexpr, STEP: tl.constexpr, FOLD_M: tl.constexpr, FOLD_CELLS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Without `values`, a key's first D features are its value too."""
    GROUPS: tl.constexpr = HEADS // GROUP
    GROWS: tl.constexpr = first_keys is None
    WIDTH: tl.constexpr = BLOCK_D + plan.PARTIAL_EXTRA
    within, features = tl.arange(0, BM) // GROUP, tl.arange(0, BLOCK_D)[None, :]
    rest = D + tl.arange(0, BLOCK_REST)[None, :]
    wait_for_inputs(OVERLAP)
    for number in range(tl.program_id(0), tl.load(counters + plan.ITEM_COUNT) * GROUPS, tl.num_programs(0)):
        item, group = items + number // GROUPS * plan.ITEM_FIELDS, number % GROUPS
        rows, live = tl.load(item + plan.ROW) + within, within < tl.load(item + plan.ROWS)
        heads, slot = group * GROUP + tl.arange(0, BM) % GROUP, tl.load(item + plan.SLOT)
        segment, last = tl.load(item + plan.SEGMENT), tl.load(item + plan.LAST_KEY)
        root, node = tl.load(item + plan.ROOT), tl.load(item + plan.NODE)
        limits = tl.minimum(tl.load(last_keys + rows, live, -1), last)
        if first_keys is not None:
            first, firsts = tl.load(item + plan.FIRST_KEY), tl.load(first_keys + rows, live, 0)
        kv_head, asking = group // (GROUPS // KV_HEADS), queries + ((rows * HEADS + heads) * KEY)[:, None]
        query = tl.load(asking + features, live[:, None] & (features < D), 0.0)
        if values is None:
            query_rest = tl.load(asking + rest, live[:, None] & (rest < KEY), 0.0)

        peak, mass, total = _nothing(BM, BLOCK_D)
        while first_span(segment, GROWS) * SPAN <= last:
            part_peak, part_mass, part_total = _nothing(BM, BLOCK_D)
            end = tl.minimum(first_span(segment + 1, GROWS) * SPAN, last + 1)
            for start in range(first_span(segment, GROWS) * SPAN, end, STEP):
                key_positions = start + tl.arange(0, STEP)
                stored, readable = key_positions, key_positions <= last
                if ancestors is not None:
                    on_path = readable & (key_positions > root) & (node > 0)
                    path = tl.load(ancestors + node * PATH + key_positions - root, on_path, 0)
                    stored = tl.where(on_path, root + path, key_positions)
                pages = tl.load(block_table + slot * blocks + stored // PAGE, readable, 0).to(tl.int64)
                seen = key_positions[None, :] <= limits[:, None]
                if first_keys is not None:
                    readable &= key_positions >= first
                    seen &= key_positions[None, :] >= firsts[:, None]
                if visible is not None:
                    readable &= tl.load(visible + slot * blocks * PAGE + key_positions, readable, 0) != 0
                    seen &= readable[None, :]
                entries = (((pages * PAGE + stored % PAGE) * KV_HEADS + kv_head) * KEY)[:, None]
                step_keys = tl.load(keys + entries + features, readable[:, None] & (features < D), 0.0)
                step_keys = fp8.widened(step_keys, query.dtype)
                scores = tl.dot(query, tl.trans(step_keys), input_precision="ieee")
                if values is None:
                    step_values = step_keys
                    step_rest = tl.load(keys + entries + rest, readable[:, None] & (rest < KEY), 0.0)
                    scores = tl.dot(query_rest, tl.trans(step_rest), scores, input_precision="ieee")
                else:
                    step_values = tl.load(values + entries + features, readable[:, None] & (features < D), 0.0)
                    step_values = fp8.widened(step_values, query.dtype)
                part_peak, part_mass, part_total = _absorb(
                    part_peak, part_mass, part_total, tl.where(seen, scores * scale, float("-inf")), step_values
                )
            peak, mass, total = _fold(peak, mass, total, part_peak, part_mass, part_total)
            segment += 1

        tile_items = tl.load(item + plan.TILE_ITEMS)
        if tile_items == 1:
            _store_result(out + (rows * HEADS + heads) * D, mass, total, live, D)
        else:
            tile_row, parts = tl.load(item + plan.TILE_ROW), tl.load(item + plan.PARTS)
            own = partials + tl.load(item + plan.FIRST_PARTIAL) * HEADS * WIDTH
            partial = own + (((rows - tile_row) * HEADS + heads) * parts + tl.load(item + plan.PART)) * WIDTH
            tl.store(partial[:, None] + features, total, live[:, None])
            tl.store(partial + BLOCK_D, peak, live)
            tl.store(partial + BLOCK_D + 1, mass, live)
            tl.debug_barrier()
            finished = counters + plan.FINISHED + tl.load(item + plan.TILE) * GROUPS + group
            if tl.atomic_add(finished, 1, sem="acq_rel") == tile_items - 1:
                tl.store(finished, 0)  # For the next layer.
                fold_rows, fold_heads = tl.arange(0, FOLD_M) // GROUP, group * GROUP + tl.arange(0, FOLD_M) % GROUP
                in_tile, asked = fold_rows < tl.load(item + plan.TILE_ROWS), fold_rows * HEADS + fold_heads
                all_mass, all_total = _fold_partials(
                    own + asked * parts * WIDTH, parts, in_tile, FOLD_M, BLOCK_D, FOLD_CELLS
                )
                _store_result(out + (tile_row * HEADS + asked) * D, all_mass, all_total, in_tile, D)
