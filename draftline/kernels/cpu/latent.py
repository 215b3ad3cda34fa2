"""What multi-head latent attention does before and after `attend`."""

import torch

from draftline.kernels.cpu.products.projections import linear
from draftline.kernels.cpu.rows import rms_norm
from draftline.kernels.records import LatentInputs, LayerCache, Layout, Stream, cache_cells


def cache_latents(stream: Stream, inputs: LatentInputs, layout: Layout, cache: LayerCache) -> torch.Tensor:
    """Caches each row's normed latent and its turned key, and returns the rest of the projection."""
    dtype, latent_size, turning = cache.keys.dtype, cache.values.shape[2], layout.rope_table.shape[1]
    projected = linear(stream.values, inputs.projection)
    queries, latents, keys = projected.tensor_split([-latent_size - turning, -turning], dim=1)
    entries = torch.cat([rms_norm(latents, inputs.latent_norm, dtype), _turn(keys[:, None], layout)[:, 0]], dim=1)
    cache.keys.index_copy_(0, cache_cells(layout.block_table, *layout.rows[:2]), entries[:, None])
    return rms_norm(queries, inputs.query_norm, dtype)


def project_heads(rows: torch.Tensor, weights: torch.Tensor, layout: Layout | None = None) -> torch.Tensor:
    """[N, heads, in] by [heads, out, in]. With a layout, RoPE turns each head's last outputs."""
    out = (rows.transpose(0, 1) @ weights.mT).transpose(0, 1).contiguous()
    if layout:
        turning = out[:, :, -layout.rope_table.shape[1] :]
        turning.copy_(_turn(turning, layout))
    return out


def _turn(features: torch.Tensor, layout: Layout) -> torch.Tensor:
    turns = layout.rope_table[layout.rows.rope_rows, None].view(torch.complex64)
    pairs = features.to(torch.float32, copy=True).contiguous().view(torch.complex64)
    return (pairs * turns).view(torch.float32).to(features.dtype)
