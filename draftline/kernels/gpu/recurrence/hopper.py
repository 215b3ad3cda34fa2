"""Launches the CUDA kernels in `ops/csrc/recurrence*`."""

import torch

from draftline.kernels.gpu.launch import cuda_kernel_processors
from draftline.kernels.records import DeltaNet, DeltaSizes, Layout, RecurrentCache


def applies(projected: torch.Tensor, sizes: DeltaSizes) -> bool:
    """With an odd number of heads, rows would not be aligned."""
    fits = (sizes.key_size, sizes.value_size, sizes.taps) == (128, 128, 4) and sizes.value_heads % 2 == 0
    return fits and projected.itemsize == 2 and cuda_kernel_processors(projected.device) > 0


def launch(
    projected: torch.Tensor, net: DeltaNet, layout: Layout, cache: RecurrentCache | None,
    raw_rates: torch.Tensor | None, out: torch.Tensor,
) -> None:  # fmt: skip
    sizes, count, runs = net.sizes, len(projected), layout.runs
    by_slot = layout.recurrence if cache and layout.recurrence else (None,) * 4
    mixed = rates = answers = None
    if not cache or runs.longest > cache.spare:  # Then three kernels take turns, where else one does all.
        mixed = projected.new_empty(count, sizes.channels)
        rates, answers = (out.new_empty(count, n, dtype=torch.float32) for n in (2 * sizes.value_heads, sizes.values))
    torch.ops.draftline.delta_net(
        projected, raw_rates, net.taps, net.decay, net.decay_bias, *net.norm, sizes.key_heads, runs.whole_starts(),
        runs.longest, *layout.rows[:2], *by_slot, *(cache or (None,) * 4), mixed, rates, answers, out,
    )  # fmt: skip
