"""Shares a pass's attention out among the GPU's blocks. It decides speed alone.

A tile is some rows of one run, with all the query heads of one KV head. It becomes one item of work or, if it is long
beside the rest of the pass, several: the first takes the leading segments, and each other one segment. The plan is
made on the device, once for all layers, so a graph costs what its sequences' real lengths do.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.attention.segments import SPAN, first_span, segment_of
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import LayerCache, Layout

# The int32 fields of an item, as in ops/csrc/attention.h.
ROW, ROWS, SLOT, SEGMENT, LAST_KEY, ROOT, NODE, PARTIAL = map(tl.constexpr, range(8))
TILE, TILE_ROW, TILE_ROWS, TILE_PARTIAL, PARTS, TILE_ITEMS = map(tl.constexpr, range(8, 14))
ITEM_FIELDS = tl.constexpr(16)
# `Plan.counters`: the number of items, those handed out, then for each tile and KV head those finished.
ITEM_COUNT, FINISHED = tl.constexpr(0), tl.constexpr(2)
PARTIAL_EXTRA = tl.constexpr(8)
"""Floats after a partial result's features: its peak, its mass, and padding to whole sectors."""

_SPARE_ITEMS = 4096
FEW_QUERIES = 32
_LEAST_SPANS = 1, 16
"""In the first item of a tile of few queries, and of any other, whose partial results cost more."""
_SLACK = 1, 8
"""Likewise: a tile stays whole if it has no more spans than this beyond that item's. Folding takes as long."""


class Plan(NamedTuple):
    items: torch.Tensor
    counters: torch.Tensor
    partials: torch.Tensor
    """float32 [room, heads, features + PARTIAL_EXTRA]."""
    tiles: int


def plan_for(
    layout: Layout, cache: LayerCache, heads: int, features: int, tile_rows: int, blocks: int
) -> tuple[Plan, bool]:
    """Also says whether the plan is an earlier layer's, which a kernel may read before it waits for its inputs."""
    memo = {} if layout.memo is None else layout.memo
    key = heads, cache.keys.shape[1], features, tile_rows, blocks
    if is_settled := key in memo:
        return memo[key], is_settled
    memo[key] = _make_plan(layout, cache.scratch, *key)
    return memo[key], is_settled


def _make_plan(
    layout: Layout, scratch: torch.Tensor, heads: int, kv_heads: int, features: int, tile_rows: int, blocks: int
) -> Plan:
    may_overlap = not layout.runs.cuts_now(tile_rows)
    tile_starts = layout.runs.tile_starts(tile_rows)
    tiles, tree = len(tile_starts) - 1, layout.tree
    tree_rows = min(len(tree.nodes), layout.runs.most_runs * len(tree.depths)) if tree else 0
    depth, width = tree.ancestors.shape[1] - 1 if tree else 0, features + PARTIAL_EXTRA.value
    tree_parts = tree_rows * (2 + triton.cdiv(depth, SPAN.value))  # Before the root's segment, in it, and after.
    # Trees cannot do without partial results, so a pass with more nodes than the scratch holds brings its own room.
    room = max(len(scratch) // (heads * width), tree_parts + tree_rows)
    floats = room * heads * width
    partials = (scratch[:floats] if floats <= len(scratch) else scratch.new_empty(floats)).view(room, heads, width)
    items = tile_starts.new_empty(tiles + _SPARE_ITEMS + tree_parts, ITEM_FIELDS.value)
    counters = tile_starts.new_empty(FINISHED.value + tiles * kv_heads)
    _plan[(tiles,)](
        tile_starts, layout.rows.slots, layout.rows.positions, tree and tree.nodes, tree and tree.depths, items,
        counters, tiles, room - tree_parts, _SPARE_ITEMS, kv_heads / blocks,
        depth, kv_heads, heads // kv_heads, FEW_QUERIES, *_LEAST_SPANS,
        *_SLACK, max(triton.next_power_of_2(tiles), 128), **launch_options(scratch.device, may_overlap),
    )  # fmt: skip
    return Plan(items, counters, partials, tiles)


@triton.jit
def _own(values: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tiles == tl.program_id(0), values, 0))


@triton.jit
def _of_later(values: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tiles > tl.program_id(0), values, 0))


@triton.jit(
    do_not_specialize=["tile_count", "spare_partials", "depth"], do_not_specialize_on_alignment=["slots", "positions"]
)
def _plan(
    tile_starts: tl.tensor, slots: tl.tensor, positions: tl.tensor, nodes: tl.tensor, depths: tl.tensor,
    items: tl.tensor, counters: tl.tensor, tile_count: tl.tensor, spare_partials: tl.tensor, spare_items: tl.tensor,
    share_per_span: tl.tensor, depth: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, FEW: tl.constexpr,
    FEW_LEAST: tl.constexpr, MANY_LEAST: tl.constexpr, FEW_SLACK: tl.constexpr, MANY_SLACK: tl.constexpr,
    TILES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sizes up all tiles, and writes the items of its own. Long items come first in the list. Else later
    tiles do, and also get room first: they are the decoding rows, and a prompt's longest."""
    tile, tiles = tl.program_id(0), tl.arange(0, TILES)
    firsts = tl.load(tile_starts + tiles, tiles < tile_count, 0)
    counts = tl.load(tile_starts + tiles + 1, tiles < tile_count, 0) - firsts
    first, count = tl.load(tile_starts + tile), tl.load(tile_starts + tile + 1) - tl.load(tile_starts + tile)
    slot, root = tl.load(slots + first, count > 0, 0), tl.load(positions + first, count > 0, 0)
    # The last key that all of a tile's rows read from the same place.
    lasts = tl.maximum(tl.load(positions + firsts + counts - 1, counts > 0, -1), -1)
    spans = tl.where(counts > 0, tl.maximum(lasts, 0) // SPAN + 1, 0)
    shared = segment_of(tl.maximum(spans - 1, 0)) + 1
    forked = tl.zeros_like(shared)
    if nodes is not None:
        # From its root's segment on, each node of a tree reads its own path, in items of its own.
        last_nodes = tl.load(nodes + firsts + counts - 1, lasts >= 0, 0)
        roots = tl.maximum(lasts - last_nodes, 0)
        shared = tl.where(last_nodes > 0, segment_of(roots // SPAN), shared)
        forked = tl.where(last_nodes > 0, segment_of((roots + depth) // SPAN) + 1 - shared, 0)
        root -= tl.load(nodes + first, count > 0, 0)

    # A block's fair share is a whole number of the longest leading items. Single segments fill the gaps.
    are_few, share, longest = counts * GROUP <= FEW, tl.sum(spans) * share_per_span, tl.max(spans)
    lead_spans = tl.maximum((share / tl.ceil(share / longest)).to(tl.int32), tl.where(are_few, FEW_LEAST, MANY_LEAST))
    is_long = spans > lead_spans + tl.maximum(lead_spans // 8, tl.where(are_few, FEW_SLACK, MANY_SLACK))
    singles = tl.where(is_long, tl.maximum(shared - segment_of(lead_spans), 0), 0)
    fits = tl.cumsum((singles + (singles > 0)) * counts, 0, reverse=True) <= spare_partials
    singles = tl.where(fits & (tl.cumsum(singles, 0, reverse=True) <= spare_items), singles, 0)
    parts, leads, others = 1 + singles + forked, (counts > 0).to(tl.int32), singles + forked * counts

    large = (2 * spans > tl.minimum(lead_spans, longest)).to(tl.int32)
    lead_place = tl.where(
        _own(large, tiles) > 0, _of_later(large, tiles), tl.sum(large) + _of_later(leads - large, tiles)
    )
    other_place = tl.sum(leads) + _of_later(others, tiles)
    partial = _of_later(tl.where(parts > 1, parts * counts, 0), tiles)
    item_count, last = tl.sum(leads + others), _own(lasts, tiles)
    own_singles, own_forked = _own(singles, tiles), _own(forked, tiles)
    lead_segments = _own(shared, tiles) - own_singles
    own_parts, own_items = 1 + own_singles + own_forked, (count > 0) * (1 + own_singles + own_forked * count)
    wait_for_inputs(OVERLAP)

    if tile == 0:
        tl.store(counters + tl.arange(0, FINISHED), tl.where(tl.arange(0, FINISHED) == ITEM_COUNT, item_count, 0))
    for kv_head in range(KV_HEADS):
        tl.store(counters + FINISHED + tile * KV_HEADS + kv_head, 0)
    for start in range(0, own_items, 128):
        number = start + tl.arange(0, 128)
        live, fork = number < own_items, number - 1 - own_singles
        # Single segments go from the longest down.
        part = tl.where(fork >= 0, 1 + own_singles + fork // count, tl.where(number > 0, -fork, 0))
        within = tl.where(fork >= 0, fork % count, 0)
        last_key, node = tl.minimum(first_span(lead_segments + part) * SPAN - 1, last), 0
        if nodes is not None:
            node = tl.load(nodes + first + within, live & (fork >= 0), 0)
            last_key = tl.where(fork >= 0, tl.minimum(last_key, root + tl.load(depths + node)), last_key)
        item = items + tl.where(number > 0, other_place + number - 1, lead_place) * ITEM_FIELDS
        tl.store(item + ROW, first + within, live)
        tl.store(item + ROWS, tl.where(fork >= 0, 1, count), live)
        tl.store(item + SLOT, slot, live)
        tl.store(item + SEGMENT, tl.where(part > 0, lead_segments + part - 1, 0), live)
        tl.store(item + LAST_KEY, last_key, live)
        tl.store(item + ROOT, root, live)
        tl.store(item + NODE, node, live)
        tl.store(item + PARTIAL, partial + part * count + within, live)
        tl.store(item + TILE, tile, live)
        tl.store(item + TILE_ROW, first, live)
        tl.store(item + TILE_ROWS, count, live)
        tl.store(item + TILE_PARTIAL, partial, live)
        tl.store(item + PARTS, own_parts, live)
        tl.store(item + TILE_ITEMS, own_items, live)
