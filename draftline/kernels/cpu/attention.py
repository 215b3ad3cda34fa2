"""Attention over the paged cache."""

from functools import partial

import torch
from torch.nn import functional

from draftline.kernels.records import FP8, FP8_LARGEST, LayerCache, Layout, cache_cells


def attend(queries: torch.Tensor, cache: LayerCache, layout: Layout, scale: float) -> torch.Tensor:
    """Takes [N, heads, key size] and returns [N, heads * value size]."""
    out = queries.new_zeros(*queries.shape[:2], cache.values.shape[2])
    asking, answers = (rows.transpose(0, 1)[None].split(layout.runs.lengths, dim=2) for rows in (queries, out))
    scale *= cache.key_range.scale
    known = {} if layout.memo is None else layout.memo
    for run, (query, answer) in enumerate(zip(asking, answers, strict=True)):
        if (key := (run, layout.window, layout.last_keys is None)) not in known:
            known[key] = _keys_of_run(layout, *layout.runs.starts[run : run + 2])
        cells, mask = known[key]
        if len(cells):
            keys, values = (_read(part, cells, query.dtype).transpose(0, 1)[None] for part in cache[:2])
            answer.copy_(_attend_run(query, keys, values, mask, scale))
    return out.flatten(1)


def _attend_run(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    attention = partial(functional.scaled_dot_product_attention, attn_mask=mask, scale=scale, enable_gqa=True)
    answers = attention(queries, keys, values)
    if mask is None or queries.dtype != torch.float16 or answers.isfinite().all():
        return answers
    # PyTorch adds its mask, so an entry that overflowed also spoils the rows that must not see it.
    is_lost = ~torch.cat([keys, values], dim=3).isfinite().all(dim=(0, 1, 3))
    answers = attention(queries, *(entries.masked_fill(is_lost[:, None], 0) for entries in (keys, values)))
    return answers.masked_fill((mask & is_lost).any(dim=1, keepdim=True), torch.nan)


def _read(entries: torch.Tensor, cells: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if entries.dtype != FP8:
        return entries.index_select(0, cells)
    # Through float16's fields, several times faster than PyTorch's own conversion.
    codes = entries.view(torch.int8).index_select(0, cells).short()
    numbers = codes.bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16).to(dtype).mul_(256)
    # That reads NaN, the mark of an overflow, as 480.
    return numbers.masked_fill_(numbers.abs() > FP8_LARGEST, torch.nan) if dtype == torch.float16 else numbers


def _keys_of_run(layout: Layout, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The cache cells that a run reads, and which of them each row may see, if not all."""
    slot, positions = layout.rows.slots[start], layout.rows.positions[start:end]
    lasts = positions if layout.last_keys is None else layout.last_keys[start:end]
    tree, window, stands = None, layout.window, positions
    if layout.tree:
        tree, nodes = layout.tree.of(int(slot)), layout.tree.nodes[start:end]
        stands = positions + tree.depths[nodes] - nodes
    keys = torch.arange(max(int(stands.min()) - window + 1, 0) if window else 0, max(int(lasts.max()) + 1, 0))
    if layout.visible is not None:
        keys = keys[layout.visible[slot, keys].bool()]
    seen, keys_stand = keys <= lasts[:, None] if end - start > 1 else None, keys
    if tree and len(keys) and nodes.any():
        root = positions[0] - nodes[0]
        seen = (keys <= root) | (keys == root + tree.ancestors[nodes, :, None]).any(dim=1)
        keys_stand = torch.minimum(keys, root + tree.depths[(keys - root).clamp(min=0)])
    if window and seen is not None:
        seen &= keys_stand > stands[:, None] - window
    return cache_cells(layout.block_table, slot, keys), seen
