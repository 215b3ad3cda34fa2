"""The kernels in plain PyTorch."""

from draftline.kernels.cpu import attention, experts, latent, post_norm, recurrence, rows, vision
from draftline.kernels.cpu.drafting import blocks, budgets, history, ngram, trees
from draftline.kernels.cpu.logits import controls, sampling
from draftline.kernels.cpu.products import lora, projections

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
