"""Causal attention over the paged cache."""

import torch
from torch.nn import functional

from draftline.kernels.records import LayerCache, Layout, cache_cells


def attend(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float) -> torch.Tensor:
    """Takes [N, heads, key size] and returns [N, heads * value size]."""
    out = queries.new_zeros(*queries.shape[:2], cache.values.shape[2])
    asking, answers = (rows.transpose(0, 1)[None].split(layout.runs.lengths, dim=2) for rows in (queries, out))
    known = {} if layout.memo is None else layout.memo
    for run, (query, answer) in enumerate(zip(asking, answers, strict=True)):
        if run not in known:
            known[run] = _keys_of_run(layout, *layout.runs.starts[run : run + 2])
        cells, mask = known[run]
        if len(cells):
            keys, values = (part.index_select(0, cells).transpose(0, 1)[None] for part in cache[:2])
            answer.copy_(
                functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)
            )
    return out.flatten(1)


def _keys_of_run(layout: Layout, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The cache cells that a run reads, and which of them each row may see, if not all."""
    slot, positions = layout.rows.slots[start], layout.rows.positions[start:end]
    keys = torch.arange(max(int(positions.max()) + 1, 0))
    if layout.visible is not None:
        keys = keys[layout.visible[slot, keys].bool()]
    seen = keys <= positions[:, None] if end - start > 1 else None
    if layout.tree and len(keys) and (nodes := layout.tree.nodes[start:end]).any():
        root = positions[0] - nodes[0]
        seen = (keys <= root) | (keys == root + layout.tree.ancestors[nodes, :, None]).any(dim=1)
    return cache_cells(layout.block_table, slot, keys), seen
