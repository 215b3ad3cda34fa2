"""Chooses each row's experts, and groups the choices by expert.

A pair is one row's choice of one expert, numbered `row * top_k + rank`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import SigmoidRouting

LEAST = tl.constexpr(-3e38)


class Routing(NamedTuple):
    """Without `sizes` and `members`, the CUDA products work them out, and write `scores`."""

    sizes: torch.Tensor | None
    """int32 [E]: how many pairs each expert has."""
    members: torch.Tensor | None
    """int32 [E, N]: those pairs."""
    scores: torch.Tensor
    """float32 [N, top_k]: each pair's logit."""


def route(
    logits: torch.Tensor, experts: int, top_k: int, has_shared: bool, sigmoid: SigmoidRouting | None = None
) -> Routing:
    """A shared expert has the number after the others', and the rank after the chosen."""
    (count, width), in_all, choices = logits.shape, experts + has_shared, top_k + has_shared
    shapes = (count, choices), (in_all,), (in_all, count)
    chosen, sizes, members = (logits.new_empty(shape, dtype=torch.int32) for shape in shapes)
    scores, options = logits.new_empty(count, choices), launch_options(logits.device)
    bias, groups, best_groups = sigmoid[:3] if sigmoid else (None, 1, 1)
    _choose[(count,)](
        logits, bias, chosen, scores, width, top_k, best_groups, choices, groups, experts // groups,
        *map(triton.next_power_of_2, (choices, groups, experts // groups)), num_warps=1, **options,
    )  # fmt: skip
    block, warps = (512, 4) if count * choices <= 512 else (4096, 8)
    _group[(in_all,)](chosen, count, sizes, members, choices, block, num_warps=warps, **options)
    return Routing(sizes, members, scores)


@triton.jit
def _in_best_groups(scores: tl.tensor, BEST: tl.constexpr) -> tl.tensor:
    """`scores` has a row for each group, which counts for the sum of its best two."""
    groups, members = tl.arange(0, scores.shape[0])[:, None], tl.arange(0, scores.shape[1])[None, :]
    first, place = tl.max(scores, 1, return_indices=True, keep_dims=True)
    own = first + tl.max(tl.where(members == place, LEAST, scores), 1, keep_dims=True)
    beats = tl.where(tl.trans(groups) < groups, tl.trans(own) >= own, tl.trans(own) > own)
    return tl.sum(beats.to(tl.int32), 1, keep_dims=True) < BEST


@triton.jit
def _choose(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, scores: tl.tensor, LOGITS: tl.constexpr,
    TOP_K: tl.constexpr, BEST: tl.constexpr, CHOICES: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one row. A tie goes to the lower number."""
    groups, members = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    experts, inside = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    row, ranks = tl.program_id(0), tl.arange(0, BLOCK_CHOICES)
    if bias is not None:
        biases = tl.load(bias + experts, inside, LEAST / 4)
    wait_for_inputs(OVERLAP)
    ranked = tl.load(logits + row * LOGITS + experts, inside, 0.0)
    if bias is not None:
        ranked = tl.sigmoid(ranked) + biases
    if BEST < GROUPS:
        ranked = tl.where(_in_best_groups(ranked, BEST), ranked, LEAST)
    # Padding may hold NaN, and must still choose real experts, each once.
    ranked = tl.where(inside, tl.where(ranked > LEAST, ranked, LEAST), float("-inf"))
    own = tl.full((BLOCK_CHOICES,), GROUPS * SIZE, tl.int32)
    for rank in range(TOP_K):
        expert = tl.min(tl.where(ranked == tl.max(ranked), experts, GROUPS * SIZE))
        ranked = tl.where(experts == expert, float("-inf"), ranked)
        own = tl.where(ranks == rank, expert, own)
    tl.store(chosen + row * CHOICES + ranks, own, ranks < CHOICES)
    tl.store(scores + row * CHOICES + ranks, tl.load(logits + row * LOGITS + own, own < LOGITS, 0.0), ranks < CHOICES)


@triton.jit(do_not_specialize=["count"])
def _group(
    chosen: tl.tensor, count: tl.tensor, sizes: tl.tensor, members: tl.tensor, CHOICES: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each expert looks for its own pairs, so nothing is sorted."""
    expert, size = tl.program_id(0), tl.zeros((), tl.int32)
    wait_for_inputs(OVERLAP)
    for start in range(0, count * CHOICES, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + pairs, pairs < count * CHOICES, -1) == expert
        tl.store(members + expert * count + size + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        size += tl.sum(is_own.to(tl.int32))
    tl.store(sizes + expert, size)
