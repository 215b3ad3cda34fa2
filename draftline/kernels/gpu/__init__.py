"""The kernels in OpenAI Triton. A row's bits never depend on the other rows or on the tiling.

Three rules make it so. A matrix product runs down its whole inner dimension in one accumulator. Any
other sum across a tile is taken in integers, where order cannot matter. And the compiler may not fuse
a multiply with an add, since it would choose differently for different tiles.
"""

from draftline.kernels.gpu.attention import attend
from draftline.kernels.gpu.history import commit, locate, pick_drafts
from draftline.kernels.gpu.projections import add_projection, gated, linear, prepare, project_pair
from draftline.kernels.gpu.qkv import project_qkv
from draftline.kernels.gpu.rows import enter, lookup, norm_pair, rms_norm
from draftline.kernels.gpu.sampling import perturb

__all__ = [
    "add_projection",
    "attend",
    "commit",
    "enter",
    "gated",
    "linear",
    "locate",
    "lookup",
    "norm_pair",
    "perturb",
    "pick_drafts",
    "prepare",
    "project_pair",
    "project_qkv",
    "rms_norm",
]
