"""Which weights a few-row product asks L2 for while memory would be idle. It decides speed alone."""

import torch

from draftline.kernels.gpu.tiles import ThinTile
from draftline.kernels.records import Linear

PACKED_LATE_MIB = 8
DENSE_LATE_MIB = 0
"""Of the next product's weights, which cover the end of this one and the start of that."""
EARLY_MIB = 12
"""Of its own, beyond those in its ring, while it waits for the adapters' kernels."""
_MOST_ROWS = 32
_LEAST_BYTES = 2**23
"""Smaller products start beside each other, and fetch their weights early by themselves."""
_PIECE_BYTES = 256


def regions(rows: int, layer: Linear, tile: object) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The `early` and the `late` of the CUDA products."""
    if rows > _MOST_ROWS or layer.weight.nbytes < _LEAST_BYTES:
        return None, None
    early = late = None
    if layer.addend is not None and isinstance(tile, ThinTile):
        early = _first_turn(layer.weight, 16 * tile.warps, tile.depth * tile.stages, EARLY_MIB)
    if layer.following is not None and layer.following.nbytes >= _LEAST_BYTES:
        columns, mib = (128, PACKED_LATE_MIB) if layer.packing else (64, DENSE_LATE_MIB)
        late = _first_turn(layer.following, columns, 0, mib)
    return early, late


def _first_turn(weight: torch.Tensor, tile_columns: int, start: int, mib: int) -> torch.Tensor | None:
    """What the blocks' first tiles read from `start` on, if they have about so many columns."""
    processors = torch.cuda.get_device_properties(weight.device).multi_processor_count
    outputs = len(weight) // -(-len(weight) // (tile_columns * processors))
    width = mib * 2**20 // outputs // _PIECE_BYTES * _PIECE_BYTES // weight.element_size()
    region = weight[:outputs, start : start + width]
    return region if region.numel() and weight.stride(0) * weight.element_size() % 16 == 0 else None
