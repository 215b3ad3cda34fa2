"""Tile shapes for products with a stack of matrices, such as experts. Like the others, they decide speed alone."""

import torch

from draftline.kernels.gpu.products.tiles import Tile, fitted_to

_TILES = {
    8: Tile(16, 64, 128, 4, 4),
    20: Tile(32, 128, 64, 4, 4),
    48: Tile(64, 128, 64, 4, 4),
    float("inf"): Tile(128, 128, 64, 8, 3),
}
"""By the most rows that the mean matrix has."""


def choose_stacked_tile(rows_each: float, weights: torch.Tensor) -> Tile:
    if weights.dtype == torch.float32 or weights.is_cpu:
        return Tile(16, 32, 32, 4, 2)
    tile = next(tile for most, tile in _TILES.items() if rows_each <= most)
    return fitted_to(weights.device, tile.within(weights.shape[1]))
