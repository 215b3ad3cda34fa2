"""The kernels in OpenAI Triton. A row's bits never depend on the other rows or on the tiling.

Three rules make it so. A matrix product runs down its whole inner dimension in one accumulator. Any
other sum across a tile is taken in integers, where order cannot matter. And the compiler may not fuse
a multiply with an add, since it would choose differently for different tiles.
"""

from draftline.kernels.gpu import attention, post_norm, recurrence, rows, vision
from draftline.kernels.gpu.drafting import blocks, budgets, history, ngram, trees
from draftline.kernels.gpu.logits import controls, logprobs, sampling
from draftline.kernels.gpu.mixers import gates, latent
from draftline.kernels.gpu.mixtures import experts
from draftline.kernels.gpu.products import lora, projections, qkv

__all__ = [
    "attention",
    "blocks",
    "budgets",
    "controls",
    "experts",
    "gates",
    "history",
    "latent",
    "logprobs",
    "lora",
    "ngram",
    "post_norm",
    "projections",
    "qkv",
    "recurrence",
    "rows",
    "sampling",
    "trees",
    "vision",
]
