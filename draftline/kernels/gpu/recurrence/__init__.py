"""Gated DeltaNet, row by row. Prompts, drafts and replayed rows all take the same step, so any cut gives the same bits.

A model always takes the same one of the two kinds of kernel. They agree only up to rounding, and each has its own order
for a state's cells.
"""

import torch

from draftline.kernels.gpu.recurrence import hopper, portable
from draftline.kernels.gpu.recurrence.snapshots import restore_states
from draftline.kernels.records import DeltaNet, Layout, RecurrentCache

__all__ = ["delta_net", "restore_states"]


def delta_net(
    projected: torch.Tensor,
    net: DeltaNet,
    layout: Layout,
    cache: RecurrentCache | None,
    raw_rates: torch.Tensor | None = None,
) -> torch.Tensor:
    kernel = hopper if hopper.applies(projected, net.sizes) else portable
    out = projected.new_empty(len(projected), net.sizes.values)
    kernel.launch(projected, net, layout, cache, raw_rates, out)
    return out
