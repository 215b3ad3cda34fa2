"""The kernels in plain PyTorch."""

from draftline.kernels.cpu.attention import attend
from draftline.kernels.cpu.history import commit, locate, pick_drafts
from draftline.kernels.cpu.projections import add_projection, gated, linear, prepare, project_pair, project_qkv
from draftline.kernels.cpu.rows import enter, lookup, norm_pair, rms_norm
from draftline.kernels.cpu.sampling import perturb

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
