"""Causal attention over the paged cache."""

import torch
from torch.nn import functional

from draftline.kernels.records import LayerCache, Layout, cache_cells


def attend(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float) -> torch.Tensor:
    """Takes [N, heads, head size] and returns [N, heads * head size]."""
    out = torch.zeros_like(queries)
    for start, end in zip(layout.runs.starts, layout.runs.starts[1:], strict=False):
        cells, mask = _keys_of_run(layout, start, end)
        if len(cells):
            keys, values = (part.index_select(0, cells).transpose(0, 1)[None] for part in cache[:2])
            out[start:end] = functional.scaled_dot_product_attention(
                queries[start:end].transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
    return out.flatten(1)


def _keys_of_run(layout: Layout, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The cache cells that a run reads, in the text's order, and which of them each row may see."""
    slot, positions = layout.rows.slots[start], layout.rows.positions[start:end]
    keys = torch.arange(max(int(positions.max()) + 1, 0))
    if layout.tree and len(keys) and (node := int(layout.tree.nodes[start])):
        root = len(keys) - 1 - node
        path = layout.tree.ancestors[node, : layout.tree.depths[node] + 1]
        keys = torch.cat([keys[:root], root + path])
    if layout.visible is not None:
        keys = keys[layout.visible[slot, keys].bool()]
    return cache_cells(layout.block_table, slot, keys), keys <= positions[:, None]
