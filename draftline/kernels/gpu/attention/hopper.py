"""Launches the CUDA kernel in `ops/csrc/attention.cu`."""

from functools import cache

import torch

from draftline.kernels.gpu.attention import plan, segments
from draftline.kernels.gpu.launch import cuda_kernel_processors
from draftline.kernels.records import LayerCache, Layout, PackedRuns

_FEW_QUERIES, _MANY_QUERIES = plan.FEW_QUERIES.value, 128
_CLUSTERS = 16, 8
_SMALL_BLOCKS = 2
"""So many of the smallest blocks share a processor, and fill each other's waits."""


def applies(queries: torch.Tensor, cache: LayerCache, layout: Layout) -> bool:
    """Only drafters, whose bits decide no answer, pass over keys."""
    _, heads, head_size = queries.shape
    fits = head_size <= 128 and head_size * cache.keys.itemsize % 16 == 0
    fits = fits and heads // cache.keys.shape[1] <= _MANY_QUERIES and cache.values.shape == cache.keys.shape
    return fits and queries.itemsize == 2 and layout.visible is None and cuda_kernel_processors(queries.device) > 0


def launch(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float, out: torch.Tensor) -> None:
    _, heads, head_size = queries.shape
    runs, kv_heads = layout.runs, cache.keys.shape[1]
    group, features = heads // kv_heads, 64 if head_size <= 64 else 128
    # Each node is an item of one row. Those are many, and run best in the smallest blocks, without clusters.
    is_forked = bool(layout.tree and layout.tree.per_slot) and features == 64 and group <= _FEW_QUERIES
    tile_queries = _FEW_QUERIES if runs.longest * group <= _FEW_QUERIES or is_forked else _MANY_QUERIES
    # Then the keys before each run's first row are an earlier pass's.
    is_decoding = tile_queries == _FEW_QUERIES and not isinstance(runs, PackedRuns)
    resident, cluster = _grid(queries.device, features, runs.most_runs * kv_heads * (is_decoding and not is_forked))
    blocks = plan.Blocks(features, tile_queries // group, resident, cluster)
    work, is_settled = plan.plan_for(layout, cache.scratch, heads, kv_heads, blocks)
    if features == 64 and tile_queries == _FEW_QUERIES and not cluster:
        resident *= _SMALL_BLOCKS
    short_segments = segments.NO_GROWTH if layout.window else segments.SHORT_SEGMENTS.value
    torch.ops.draftline.attend(
        queries, cache.keys, cache.values, work.first_keys, work.last_keys, layout.block_table,
        layout.tree and layout.tree.ancestors, work.items, work.counters, work.partials, out, scale, tile_queries,
        short_segments, segments.GROWTH_SHIFT.value, resident, cluster, is_settled and is_decoding,
    )  # fmt: skip


@cache
def _grid(device: torch.device, features: int, clusters_wanted: int) -> tuple[int, int]:
    """The blocks, and their number in a cluster or 0. Clusters must leave few processors out, for long contexts."""
    processors = cuda_kernel_processors(device)
    for cluster in _CLUSTERS if clusters_wanted else ():
        count = torch.ops.draftline.attention_clusters(torch.empty(1, 1, features, device=device), cluster)
        count = min(count, max(processors // cluster, clusters_wanted))
        if count >= clusters_wanted and count * cluster >= 0.8 * processors:
            return count * cluster, cluster
    return processors, 0
