"""Tells each of a stack's products which one runs right after it, so that it can fetch that one's first weights."""

from collections.abc import Sequence
from itertools import pairwise

from draftline.models.adapters.projection import Projection
from draftline.models.layer import Layer


def link_products(layers: Sequence[Layer]) -> None:
    """Not those within a mixer: attention between them would push the weights out of L2."""
    parts = [_projections(part) for layer in layers for part in (layer.mixer, layer.mlp)]
    for before, after in pairwise(parts):
        if before and after:
            before[-1].precede(after[0])
    for mlp in parts[1::2]:
        for one, other in pairwise(mlp):
            one.precede(other)


def _projections(part: object) -> list[Projection]:
    """A mixer or an MLP loads its input's projection first, and its output's last."""
    return [value for value in vars(part).values() if isinstance(value, Projection)]
