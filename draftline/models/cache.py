"""The tensors of a paged KV cache. Who owns which block is the engine's business."""

from typing import NamedTuple

import torch

from draftline.kernels.records import PAGE, LayerCache

_SCRATCH_FLOATS = 2**26


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        return 2 * self.layers * PAGE * self.kv_heads * self.head_size * self.dtype.itemsize


class KVCache:
    def __init__(self, shape: CacheShape, blocks: int, device: torch.device) -> None:
        size = (shape.layers, 2, blocks * PAGE, shape.kv_heads, shape.head_size)
        # Left as it comes: attention reads no entry that its own sequence has not written.
        self.entries = torch.empty(size, dtype=shape.dtype, device=device)
        scratch = torch.empty(_SCRATCH_FLOATS if device.type == "cuda" else 0, device=device)
        self.layers = [LayerCache(keys, values, scratch) for keys, values in self.entries]

    def move(self, sources: torch.Tensor, destinations: torch.Tensor) -> None:
        self.entries[:, :, destinations] = self.entries[:, :, sources]
