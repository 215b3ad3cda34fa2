"""Matrix products, with what follows each."""

import os

import torch
from torch.nn import functional

from draftline.kernels.cpu.rows import enter, norm_pair, rms_norm
from draftline.kernels.packing import expand
from draftline.kernels.records import (
    FP8,
    FP8_LARGEST,
    AttentionInputs,
    LayerCache,
    Layout,
    Linear,
    Norm,
    Stream,
    cache_cells,
)

_TYPICAL_ROWS = 6
_ONEDNN_SUPPORTS = {
    torch.float32: lambda: True,
    torch.bfloat16: lambda: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: lambda: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}


def prepare(layer: Linear) -> Linear:
    """Packs the weight for oneDNN, where a few rows cost about what one does. With BLAS they cost twice that."""
    layer = expand(layer)
    if not torch.backends.mkldnn.is_available() or not _ONEDNN_SUPPORTS[layer.weight.dtype]():
        return layer
    # oneDNN keeps compiled code for each row count, by default until that takes most of a gigabyte.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")
    return layer._replace(weight=torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS))


def linear(rows: torch.Tensor, layer: Linear, out: torch.Tensor | None = None) -> torch.Tensor:
    if layer.weight.is_mkldnn:
        product = torch.ops.mkldnn._linear_pointwise.default(rows, layer.weight, None, "none", [], "")
    else:
        product = functional.linear(rows, layer.weight)
    if out is not None:
        product = out.copy_(product)
    if layer.bias is not None:
        product.add_(layer.bias)
    return product if layer.addend is None else product.add_(layer.addend)


def project(stream: Stream, layer: Linear) -> torch.Tensor:
    return linear(stream.values, layer)


def add_projection(stream: Stream, rows: torch.Tensor, layer: Linear, next_norm: Norm | None) -> Stream:
    return enter(stream.residual + linear(rows, layer), next_norm, rows.dtype)


def project_pair(
    left: torch.Tensor, right: torch.Tensor, norms: tuple[Norm, Norm] | None, layer: Linear, next_norm: Norm | None
) -> Stream:
    """Starts a stream from the projection of `norm_pair`."""
    return enter(linear(norm_pair(left, right, norms), layer), next_norm, left.dtype)


def gated(stream: Stream, layer: Linear, is_gelu: bool = False) -> torch.Tensor:
    """SwiGLU, or GeGLU. The weight's rows are gate and up in turn."""
    return activate(linear(stream.values, layer), is_gelu)


def activate(product: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    gate = product[:, 0::2].contiguous()
    return (functional.gelu(gate, approximate="tanh") if is_gelu else functional.silu(gate)) * product[:, 1::2]


def project_qkv(stream: Stream, inputs: AttentionInputs, layout: Layout, cache: LayerCache) -> torch.Tensor:
    """Caches keys and values, and returns queries as [N, heads, head size]."""
    _, kv_heads, head_size = cache.keys.shape
    heads = linear(stream.values, inputs.qkv).view(len(stream.values), -1, head_size)
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    turns = layout.rope_table[layout.rows.rope_rows, None].view(torch.complex64)

    def rotate(features: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        pairs = rms_norm(features, norm, torch.float32).view(torch.complex64)
        return (pairs * turns).view(torch.float32)

    if inputs.norms_values and inputs.key_norm:
        values = functional.rms_norm(values.float(), [head_size], eps=inputs.key_norm.eps)
    keys, (centre, scale) = rotate(keys, inputs.key_norm), cache.key_range
    if centre is not None:
        keys -= centre.view(-1, head_size)[:kv_heads]
    cells = cache_cells(layout.block_table, layout.rows.slots, layout.rows.positions)
    _store(cache.keys, cells, keys if scale == 1 else keys / scale)
    _store(cache.values, cells, values)
    return rotate(queries, inputs.query_norm).to(heads.dtype)


def _store(entries: torch.Tensor, cells: torch.Tensor, rows: torch.Tensor) -> None:
    if entries.dtype == FP8:  # PyTorch copies none by index, and may turn what is too large into NaN.
        entries, rows = entries.view(torch.uint8), rows.clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8).view(torch.uint8)
    entries.index_copy_(0, cells, rows.to(entries.dtype))
