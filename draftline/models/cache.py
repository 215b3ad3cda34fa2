"""The tensors of a paged KV cache, and of recurrent states. Who owns which block or row is the engine's business."""

import math
from typing import NamedTuple, cast

import torch

from draftline.kernels.records import FP8, PAGE, DeltaSizes, KeyRange, LayerCache, RecurrentCache

_SCRATCH_FLOATS = 2**26


class RecurrentShape(NamedTuple):
    layers: tuple[int, ...]
    """Their numbers among all layers."""
    sizes: DeltaSizes

    def tensors(
        self, slots: int, snapshots: int, drafts: int, dtype: torch.dtype
    ) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Those of `RecurrentCache`, for all layers."""
        layers, sizes, ring = len(self.layers), self.sizes, RecurrentCache.ring_for(drafts, self.sizes.taps)
        return [
            ((layers, slots + snapshots, sizes.value_heads, sizes.key_size, sizes.value_size), torch.float32),
            ((layers, slots + snapshots, ring, sizes.channels), dtype),
            ((layers, slots, ring, sizes.channels), dtype),
            ((layers, slots, ring, 2 * sizes.value_heads), torch.float32),
        ]

    def nbytes(self, slots: int, snapshots: int, drafts: int, dtype: torch.dtype) -> int:
        return sum(math.prod(shape) * kind.itemsize for shape, kind in self.tensors(slots, snapshots, drafts, dtype))


class SlidingShape(NamedTuple):
    layers: tuple[int, ...]
    """Their numbers among all layers."""
    window: int
    kv_heads: int
    head_size: int


class CacheShape(NamedTuple):
    layers: int
    """Those that attend to the whole text."""
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    """The model's."""
    recurrent: RecurrentShape | None = None
    latent_size: int | None = None
    """If given, a value is so many of its key's first features, and takes no room."""
    sliding: SlidingShape | None = None
    is_fp8: bool = False
    key_ranges: tuple[tuple[int, KeyRange], ...] = ()
    """For FP8, with their layers' numbers."""

    @property
    def entry_dtype(self) -> torch.dtype:
        return FP8 if self.is_fp8 else self.dtype

    @property
    def parts(self) -> int:
        return 1 if self.latent_size else 2

    @property
    def block_bytes(self) -> int:
        return self.parts * self.layers * PAGE * self.kv_heads * self.head_size * self.entry_dtype.itemsize

    @property
    def of_sliding(self) -> "CacheShape":
        """The sliding layers', whose blocks may be others."""
        layers, _, kv_heads, head_size = self.sliding or SlidingShape((), 0, 0, 0)
        return CacheShape(len(layers), kv_heads, head_size, self.dtype, is_fp8=self.is_fp8)

    @property
    def all_block_bytes(self) -> int:
        """Where the sliding layers have the same blocks as the others, as a draft model's do."""
        return self.block_bytes + self.of_sliding.block_bytes

    def for_head(self, layers: int) -> "CacheShape":
        """So many layers, none of them recurrent, with a block for every position."""
        return self._replace(layers=layers, recurrent=None, sliding=None)


class KVCache:
    def __init__(self, shape: CacheShape, blocks: int, device: torch.device, sliding_blocks: int = 0) -> None:
        """Without `sliding_blocks`, sliding layers have the same blocks as the others."""
        self.entries = _entries(shape, blocks, device)
        self.sliding_entries = _entries(shape.of_sliding, sliding_blocks or blocks, device)
        scratch = torch.empty(_SCRATCH_FLOATS if device.type == "cuda" else 0, device=device)
        self.layers = [LayerCache(own[0], own[-1][:, :, : shape.latent_size], scratch) for own in self.entries]
        self._recurrent_layers = shape.recurrent.layers if shape.recurrent else ()
        self.by_layer: list[LayerCache | RecurrentCache | None] = [*self.layers]
        """Until `add_states`, a recurrent layer has None, and takes whole sequences."""
        for number in self._recurrent_layers:
            self.by_layer.insert(number, None)
        for number, own in zip(shape.sliding.layers if shape.sliding else (), self.sliding_entries, strict=True):
            self.by_layer.insert(number, LayerCache(own[0], own[1], scratch))
        for number, key_range in shape.key_ranges:
            self.by_layer[number] = cast(LayerCache, self.by_layer[number])._replace(key_range=key_range)

    def add_states(self, tensors: list[tuple[tuple[int, ...], torch.dtype]]) -> RecurrentCache:
        """Returns those of all layers, stacked."""
        stacks = [self.entries.new_empty(shape, dtype=dtype) for shape, dtype in tensors]
        for number, *own in zip(self._recurrent_layers, *stacks, strict=True):
            self.by_layer[number] = RecurrentCache(*own)
        return RecurrentCache(*stacks)


def _entries(shape: CacheShape, blocks: int, device: torch.device) -> torch.Tensor:
    """Left as they come: attention reads no entry that its own sequence has not written."""
    size = (shape.layers, shape.parts, blocks * PAGE, shape.kv_heads, shape.head_size)
    return torch.empty(size, dtype=shape.entry_dtype, device=device)
