"""For models that norm a branch's output before they add it, and cap their logits."""

import torch

from draftline.kernels.cpu.rows import enter, rms_norm
from draftline.kernels.records import Norm, Stream


def add_normed(
    stream: Stream,
    rows: torch.Tensor,
    norm: Norm,
    next_norm: Norm | None,
    scale: float = 1.0,
    pair: tuple[Norm, torch.Tensor, Norm] | None = None,
) -> Stream:
    """(residual + norm(rows)) * scale. With a `pair`, `rows` and its rows are first normed and added."""
    if pair:
        rows = rms_norm(rows, pair[0], torch.float32) + rms_norm(*pair[1:], torch.float32)
    return enter((stream.residual + rms_norm(rows, norm, torch.float32)) * scale, next_norm, stream.values.dtype)


def cap_logits(logits: torch.Tensor, cap: float) -> torch.Tensor:
    """In place. Those of padding stay -inf."""
    return logits.copy_(torch.where(logits == -torch.inf, logits, (logits / cap).tanh() * cap))
