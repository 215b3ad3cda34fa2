"""The kernels in plain PyTorch."""

from draftline.kernels.cpu import (
    attention,
    blocks,
    budgets,
    controls,
    experts,
    history,
    latent,
    lora,
    ngram,
    post_norm,
    projections,
    recurrence,
    rows,
    sampling,
    trees,
    vision,
)

__all__ = [
    "attention",
    "blocks",
    "budgets",
    "controls",
    "experts",
    "history",
    "latent",
    "lora",
    "ngram",
    "post_norm",
    "projections",
    "recurrence",
    "rows",
    "sampling",
    "trees",
    "vision",
]
