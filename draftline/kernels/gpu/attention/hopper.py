"""Launches the CUDA kernel in `ops/csrc/attention.cu`."""

from functools import cache

import torch

import draftline_ops
from draftline.kernels.gpu.attention import plan, segments
from draftline.kernels.records import LayerCache, Layout, PackedRuns

_MANY_QUERIES = 128


@cache
def _processors(device: torch.device) -> int:
    """0 on any GPU but Hopper."""
    if device.type == "cpu" or torch.cuda.get_device_capability(device)[0] != 9:
        return 0
    draftline_ops.load_cuda_library()
    return torch.cuda.get_device_properties(device).multi_processor_count


def applies(queries: torch.Tensor, cache: LayerCache, layout: Layout) -> bool:
    """Only drafters, whose bits decide no answer, pass over keys."""
    _, heads, head_size = queries.shape
    fits = head_size <= 128 and head_size % 8 == 0 and heads // cache.keys.shape[1] <= _MANY_QUERIES
    return fits and queries.itemsize == 2 and layout.visible is None and _processors(queries.device) > 0


def launch(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float, out: torch.Tensor) -> None:
    _, heads, head_size = queries.shape
    runs, group = layout.runs, heads // cache.keys.shape[1]
    tile_queries = plan.FEW_QUERIES if runs.longest * group <= plan.FEW_QUERIES else _MANY_QUERIES
    features, tile_rows = 64 if head_size <= 64 else 128, tile_queries // group
    work, is_settled = plan.plan_for(layout, cache, heads, features, tile_rows, _processors(queries.device))
    # If each tile is a whole run of a decoding round, the keys before its first row are an earlier pass's.
    starts_early = is_settled and runs.longest <= tile_rows and not isinstance(runs, PackedRuns)
    torch.ops.draftline.attend(
        queries, cache.keys, cache.values, layout.rows.positions, layout.block_table,
        layout.tree and layout.tree.ancestors, work.items, work.counters, work.partials, out, scale, tile_queries,
        segments.SHORT_SEGMENTS.value, segments.GROWTH_SHIFT.value, starts_early,
    )  # fmt: skip
