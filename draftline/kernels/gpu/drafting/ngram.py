"""Finds the end of a sequence's text earlier in that text, in a time that follows its length and not the context."""

import torch
import triton
import triton.language as tl

from draftline.kernels.cpu.drafting.ngram import LONGEST_MATCH
from draftline.kernels.records import History

_BLOCK = 4096


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slots"])
def _match_ending(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, slots: tl.tensor, ends: tl.tensor,
    LONGEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    text, last = tokens + slot * capacity, tl.load(lengths + slot) - 1
    best = tl.zeros([BLOCK], tl.int32)
    for start in range(0, last, BLOCK):
        places = start + tl.arange(0, BLOCK)
        matching, matched = places < last, tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(LONGEST):
            wanted = tl.load(text + tl.maximum(last - back, 0))
            # Not masked by `matching`, so that the loads do not wait for each other.
            found = tl.load(text + places - back, (places < last) & (places >= back), -1)
            matching = matching & (found == wanted) & (wanted >= 0)
            matched += matching.to(tl.int32)
        best = tl.maximum(best, tl.where(matched > 0, matched * capacity + places, 0))
    score = tl.max(best)
    tl.store(ends + tl.program_id(0), tl.where(score > 0, score % capacity, -1))


def match_ending(history: History, slots: torch.Tensor) -> torch.Tensor:
    tokens, ends = history.tokens, torch.empty_like(slots)
    _match_ending[(len(slots),)](
        tokens, tokens.shape[1], history.lengths, slots, ends, LONGEST_MATCH, _BLOCK, num_warps=16
    )
    return ends
