"""Shares a pass's attention out among the GPU's blocks. It decides speed alone.

A tile is some rows of one run, with all the query heads of one KV head. It becomes one item of work or, if it is long
beside the rest of the pass, several: the first takes the leading segments, and each other one segment. The plan is
made on the device, once for all layers of a kind, so a graph costs what its sequences' real lengths do. Under a window
a tile's segments count from the one in which its first row's window starts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.attention.segments import SPAN, first_span, segment_of
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import Layout

# The int32 fields of an item, as in ops/csrc/attention.h.
ROW, ROWS, SLOT, SEGMENT, LAST_KEY, ROOT, NODE, PART = map(tl.constexpr, range(8))
TILE, TILE_ROW, TILE_ROWS, PARTS, TILE_ITEMS, FIRST_PARTIAL = map(tl.constexpr, range(8, 14))
FIRST_KEY, ITEM_FIELDS = tl.constexpr(15), tl.constexpr(16)
# `Plan.counters`, likewise. From the last on they count the finished items of each tile and KV head.
ITEM_COUNT, HANDED_OUT, IS_CLUSTERED, FINISHED = map(tl.constexpr, range(4))
PARTIAL_EXTRA = tl.constexpr(8)
"""Floats after a partial result's features: its peak, its mass, and padding to whole sectors."""

FEW_QUERIES = tl.constexpr(32)
"""A tile of no more is bound by reading the cache, which half of the blocks can do at full speed."""
_SPARE_ITEMS = tl.constexpr(4096)


class Blocks(NamedTuple):
    """What a kernel offers."""

    features: int
    tile_rows: int
    resident: int
    """How many run at once."""
    cluster: int = 0
    """If not 0, there is a cluster of so many for each tile and KV head. Short contexts then give each block one
    segment, and are folded within the cluster."""


class Plan(NamedTuple):
    items: torch.Tensor
    counters: torch.Tensor
    partials: torch.Tensor
    """float32 [room, heads, features + PARTIAL_EXTRA]."""
    tiles: int
    first_keys: torch.Tensor | None
    last_keys: torch.Tensor
    """Between them lies what each row sees. Only a window has the former."""


def plan_for(layout: Layout, scratch: torch.Tensor, heads: int, kv_heads: int, blocks: Blocks) -> tuple[Plan, bool]:
    """Also says whether the plan is an earlier layer's, which a kernel may read before it waits for its inputs."""
    memo = {} if layout.memo is None else layout.memo
    key = heads, kv_heads, blocks, layout.window, layout.last_keys is None
    is_settled = key in memo
    if not is_settled:
        memo[key] = _make_plan(layout, scratch, heads, kv_heads, blocks)
    return memo[key], is_settled


def _make_plan(layout: Layout, scratch: torch.Tensor, heads: int, kv_heads: int, blocks: Blocks) -> Plan:
    features, tile_rows, group = blocks.features, blocks.tile_rows, heads // kv_heads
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
    items = tile_starts.new_empty(tiles + _SPARE_ITEMS.value + tree_parts, ITEM_FIELDS.value)
    counters = tile_starts.new_empty(FINISHED.value + tiles * kv_heads)
    positions = layout.rows.positions
    first_keys = torch.empty_like(positions) if layout.window else None
    last_keys = positions if layout.last_keys is None else layout.last_keys
    _plan[(tiles,)](
        tile_starts, layout.rows.slots, positions, last_keys, tree and tree.nodes, tree and tree.depths, items,
        counters, first_keys, layout.window, tiles, room - tree_parts, kv_heads / blocks.resident,
        1.0 if tile_rows * group <= FEW_QUERIES.value else 0.25, depth, blocks.cluster, kv_heads, group,
        max(triton.next_power_of_2(tiles), 128), tree.per_slot if tree else 0,
        **launch_options(scratch.device, may_overlap),
    )  # fmt: skip
    return Plan(items, counters, partials, tiles, first_keys, last_keys)


@triton.jit
def _own(values: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tiles == tl.program_id(0), values, 0))


@triton.jit
def _of_later(values: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tiles > tl.program_id(0), values, 0))


@triton.jit
def _singles(
    spans: tl.tensor, shared: tl.tensor, queries: tl.tensor, share_per_span: tl.tensor, patience: tl.tensor,
    GROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many of each tile's segments become items of their own. A block's fair share is a whole number of the
    longest leading items, and single segments fill the gaps."""
    share = tl.sum(spans) * share_per_span
    bulk = tl.maximum(queries - 1, 0) // FEW_QUERIES  # Many queries make partial results dear.
    lead = tl.maximum(share / tl.ceil(share / tl.max(spans)), 1.0 + 4 * bulk)
    is_long = spans > lead * (1 + patience) + 0.9 + 2 * bulk
    return tl.where(is_long, tl.maximum(shared - segment_of(lead.to(tl.int32), GROWS), 0), 0)


@triton.jit(
    do_not_specialize=["tile_count", "spare_partials", "depth", "cluster", "window"],
    do_not_specialize_on_alignment=["slots", "positions", "last_keys"],
)
def _plan(
    tile_starts: tl.tensor, slots: tl.tensor, positions: tl.tensor, last_keys: tl.tensor, nodes: tl.tensor,
    depths: tl.tensor, items: tl.tensor, counters: tl.tensor, first_keys: tl.tensor, window: tl.tensor,
    tile_count: tl.tensor, spare_partials: tl.tensor, share_per_span: tl.tensor, patience: tl.tensor, depth: tl.tensor,
    cluster: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TILES: tl.constexpr, PER_SLOT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sizes up all tiles, and writes the items of its own. Long items come first in the list. Else later
    tiles do, and also get room first: they are the decoding rows, and a prompt's longest."""
    GROWS: tl.constexpr = window is None
    tile, tiles = tl.program_id(0), tl.arange(0, TILES)
    firsts = tl.load(tile_starts + tiles, tiles < tile_count, 0)
    counts = tl.load(tile_starts + tiles + 1, tiles < tile_count, 0) - firsts
    first, count = tl.load(tile_starts + tile), tl.load(tile_starts + tile + 1) - tl.load(tile_starts + tile)
    slot, root = tl.load(slots + first, count > 0, 0), tl.load(positions + first, count > 0, 0)
    # The last key that all of a tile's rows read from the same place.
    lasts = tl.maximum(tl.load(last_keys + firsts + counts - 1, counts > 0, -1), -1)
    passed = 0
    if window is not None:
        starts = tl.load(positions + firsts, counts > 0, 0)
        if nodes is not None:
            starts -= tl.load(nodes + firsts, counts > 0, 0)
        all_passed = tl.maximum(starts - window + 1, 0) // SPAN
        lasts, passed = lasts - all_passed * SPAN, _own(all_passed, tiles)
    spans = tl.where(counts > 0, tl.maximum(lasts, 0) // SPAN + 1, 0)
    shared = segment_of(tl.maximum(spans - 1, 0), GROWS) + 1
    forked = tl.zeros_like(shared)
    if nodes is not None:
        # From its root's segment on, each node of a tree reads its own path, in items of its own.
        last_nodes = tl.load(nodes + firsts + counts - 1, lasts >= 0, 0)
        roots = tl.maximum(lasts - last_nodes, 0)
        shared = tl.where(last_nodes > 0, segment_of(roots // SPAN, GROWS), shared)
        forked = tl.where(last_nodes > 0, segment_of((roots + depth) // SPAN, GROWS) + 1 - shared, 0)
        root -= tl.load(nodes + first, count > 0, 0)

    singles = _singles(spans, shared, counts * GROUP, share_per_span, patience, GROWS)
    fits = tl.cumsum((singles + (singles > 0)) * counts, 0, reverse=True) <= spare_partials
    singles = tl.where(fits & (tl.cumsum(singles, 0, reverse=True) <= _SPARE_ITEMS), singles, 0)
    # A cluster's blocks have room for its partial results only if each takes a single span.
    is_clustered = first_span(tl.max(shared + forked), GROWS) == tl.max(shared + forked)
    is_clustered &= tl.max(tl.maximum(shared, 1) + forked * counts) <= cluster
    singles = tl.where(is_clustered, tl.maximum(shared - 1, 0), singles)
    parts, leads, others = 1 + singles + forked, (counts > 0).to(tl.int32), singles + forked * counts

    large = (2 * spans > tl.max(spans)).to(tl.int32)
    lead_place = _of_later(tl.where(_own(large, tiles) > 0, large, leads - large), tiles)
    lead_place = tl.where(is_clustered, tile * cluster, lead_place + (1 - _own(large, tiles)) * tl.sum(large))
    other_place = tl.where(is_clustered, lead_place + 1, tl.sum(leads) + _of_later(others, tiles))
    partial = _of_later(tl.where(parts > 1, parts * counts, 0), tiles)
    item_count, last = tl.where(is_clustered, tile_count * cluster, tl.sum(leads + others)), _own(lasts, tiles)
    own_singles, own_forked = _own(singles, tiles), _own(forked, tiles)
    lead_segments = _own(shared, tiles) - own_singles
    own_parts, own_items = 1 + own_singles + own_forked, (count > 0) * (1 + own_singles + own_forked * count)
    wait_for_inputs(OVERLAP)

    if tile == 0:
        tl.store(counters + ITEM_COUNT, item_count)
        tl.store(counters + HANDED_OUT, 0)
        tl.store(counters + IS_CLUSTERED, is_clustered)
    if window is not None:
        rows, in_tile = first + tl.arange(0, 128), tl.arange(0, 128) < count
        stands = tl.load(positions + rows, in_tile, 0)
        if nodes is not None:
            own_nodes = tl.load(nodes + rows, in_tile, 0)
            stands += tl.load(depths + slot * PER_SLOT + own_nodes) - own_nodes
        tl.store(first_keys + rows, stands - window + 1, in_tile)
    if is_clustered:  # The blocks that are left over.
        ranks = tl.arange(0, 128)
        tl.store(items + (lead_place + ranks) * ITEM_FIELDS + ROWS, 0, (ranks >= own_items) & (ranks < cluster))
    for kv_head in range(KV_HEADS):
        tl.store(counters + FINISHED + tile * KV_HEADS + kv_head, 0)
    for start in range(0, own_items, 128):
        number = start + tl.arange(0, 128)
        live, fork = number < own_items, number - 1 - own_singles
        # Single segments go from the longest down.
        part = tl.where(fork >= 0, 1 + own_singles + fork // count, tl.where(number > 0, -fork, 0))
        within = tl.where(fork >= 0, fork % count, 0)
        last_key, node = tl.minimum(first_span(lead_segments + part, GROWS) * SPAN - 1, last) + passed * SPAN, 0
        if nodes is not None:
            node = tl.where(fork >= 0, slot * PER_SLOT, 0) + tl.load(nodes + first + within, live & (fork >= 0), 0)
            last_key = tl.where(fork >= 0, tl.minimum(last_key, root + tl.load(depths + node)), last_key)
        item = items + tl.where(number > 0, other_place + number - 1, lead_place) * ITEM_FIELDS
        tl.store(item + ROW, first + within, live)
        tl.store(item + ROWS, tl.where(fork >= 0, 1, count), live)
        tl.store(item + SLOT, slot, live)
        tl.store(item + SEGMENT, passed + tl.where(part > 0, lead_segments + part - 1, 0), live)
        tl.store(item + LAST_KEY, last_key, live)
        tl.store(item + ROOT, root, live)
        tl.store(item + NODE, node, live)
        tl.store(item + PART, part, live)
        tl.store(item + TILE, tile, live)
        tl.store(item + TILE_ROW, first, live)
        tl.store(item + TILE_ROWS, count, live)
        tl.store(item + FIRST_PARTIAL, partial, live)
        tl.store(item + PARTS, own_parts, live)
        tl.store(item + TILE_ITEMS, own_items, live)
        if window is not None:
            tl.store(item + FIRST_KEY, root - window + 1, live)
