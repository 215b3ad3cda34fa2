"""Shares a round's tokens out among its sequences."""

import torch
import triton
import triton.language as tl

from draftline.kernels import budgets
from draftline.kernels.budgets import Shares
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import History

LEAST_LOG_PROB, STEPS_PER_NAT = tl.constexpr(budgets.LEAST_LOG_PROB), tl.constexpr(budgets.STEPS_PER_NAT)
DOUBT_BITS = tl.constexpr(13)
"""They hold the sum over eight drafts."""


@triton.jit(do_not_specialize=["capacity", "stride", "count", "drafts", "budget"])
def _share_budget(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, confidence: tl.tensor, stride: tl.tensor,
    slots: tl.tensor, starts: tl.tensor, token_entries: tl.tensor, offsets: tl.tensor, logit_tokens: tl.tensor,
    count: tl.tensor, drafts: tl.tensor, budget: tl.tensor, ENTRY_BITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    entries, steps = tl.arange(0, 1 << ENTRY_BITS)[:, None], tl.arange(0, 8)[None, :]
    is_entry = entries < count
    live = is_entry & (steps < drafts)
    wait_for_inputs(OVERLAP)
    slot = tl.load(slots + entries, is_entry, 0)
    length = tl.load(lengths + slot)
    cells, is_real = tokens + slot * capacity + length + steps, live & (length >= 0)
    own = tl.load(confidence + slot * stride + steps, live, 0.0)
    own = tl.where((tl.load(cells, is_real, -1) >= 0) & (own > LEAST_LOG_PROB), tl.minimum(own, 0.0), LEAST_LOG_PROB)
    doubts = tl.cumsum((own * -STEPS_PER_NAT).to(tl.int32), 1)
    keys = tl.where(live, (doubts * 8 + steps << ENTRY_BITS) + entries, 2**30)
    bound = 0  # The keys differ, so some bound has just the budget's drafts below it.
    for bit in range(DOUBT_BITS + 2 + ENTRY_BITS, -1, -1):
        higher = bound + (1 << bit)
        bound = tl.where(tl.sum((keys < higher).to(tl.int32)) <= budget - count, higher, bound)
    is_kept = keys < bound
    tl.store(cells, -1, is_real & ~is_kept)

    # Triton 3.6 gets a running sum wrong in the layout that a reduction leaves, so this one goes through memory.
    kept, numbers = tl.sum(is_kept.to(tl.int32), 1, keep_dims=True), tl.arange(0, 1 << ENTRY_BITS)
    tl.store(starts + 1 + entries, kept + 1, is_entry)
    tl.debug_barrier()
    ends = tl.cumsum(tl.load(starts + 1 + numbers, numbers < count, 0), 0)
    tl.debug_barrier()
    tl.store(starts, 0)
    tl.store(starts + 1 + numbers, ends, numbers < count)
    tl.debug_barrier()
    first = tl.load(starts + entries, is_entry, 0)
    tl.store(token_entries + first, entries, is_entry)
    tl.store(offsets + first, -1, is_entry)
    tl.store(logit_tokens + entries * (drafts + 1), first, is_entry)
    tl.store(token_entries + first + 1 + steps, entries, is_kept)
    tl.store(offsets + first + 1 + steps, steps, is_kept)
    tl.store(logit_tokens + entries * (drafts + 1) + 1 + steps, first + tl.minimum(steps + 1, kept), live)


def share_budget(history: History, confidence: torch.Tensor, slots: torch.Tensor, shares: Shares) -> None:
    count, width = shares.logit_tokens.shape
    _share_budget[(1,)](
        history.tokens, history.tokens.shape[1], history.lengths, confidence, confidence.stride(0), slots, *shares,
        count, width - 1, len(shares.entries), max((count - 1).bit_length(), 5), num_warps=1,
        **launch_options(slots.device),
    )  # fmt: skip
