"""Starts sequences from snapshots of the recurrent state."""

import torch
import triton
import triton.language as tl

from draftline.kernels.records import Layout

_COPIED_WORDS = 4096


def restore_states(stores: list[torch.Tensor], layout: Layout, sources: torch.Tensor) -> None:
    starts = layout.runs.whole_starts()
    for store in stores:
        words = store.flatten(2)
        layers, rows, size = words.shape
        _restore[(8, layers, len(starts) - 1)](words, starts, *layout.rows[:2], sources, rows, size, _COPIED_WORDS)


@triton.jit(do_not_specialize=["slots", "positions", "starts", "rows"])
def _restore(
    words: tl.tensor, starts: tl.tensor, slots: tl.tensor, positions: tl.tensor, sources: tl.tensor, rows: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.load(starts + tl.program_id(2))
    is_run = first < tl.load(starts + tl.program_id(2) + 1)
    slot = tl.load(slots + first, is_run, 0)
    source = tl.load(sources + slot, tl.load(positions + first, is_run, -1) >= 0, 0)
    if source > 0:
        layer = tl.program_id(1).to(tl.int64) * rows
        for start in range(tl.program_id(0) * BLOCK, SIZE, tl.num_programs(0) * BLOCK):
            cells = start + tl.arange(0, BLOCK)
            saved = tl.load(words + (layer + source) * SIZE + cells, cells < SIZE)
            tl.store(words + (layer + slot) * SIZE + cells, saved, cells < SIZE)
