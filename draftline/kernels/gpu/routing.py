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
    (count, width), in_all = logits.shape, experts + has_shared
    sizes, members = (logits.new_empty(shape, dtype=torch.int32) for shape in ((in_all,), (in_all, count)))
    routing = Routing(sizes, members, logits.new_empty(count, top_k + has_shared))
    block = triton.next_power_of_2(experts)
    rows, warps = (8, 4) if count <= 8 else (max(8192 // block, 8), 8)
    _route[(in_all,)](
        logits, _biased(logits, sigmoid) if sigmoid else logits, count, *routing, experts, block, top_k,
        int(has_shared), width, rows, num_warps=warps, **launch_options(logits.device),
    )  # fmt: skip
    return routing


def _biased(logits: torch.Tensor, sigmoid: SigmoidRouting) -> torch.Tensor:
    out, size = torch.empty_like(logits), logits.shape[1] // sigmoid.groups
    _bias_and_keep_best_groups[(len(logits),)](
        logits, sigmoid.bias, out, sigmoid.groups, sigmoid.best_groups, size,
        *map(triton.next_power_of_2, (sigmoid.groups, size)), num_warps=1, **launch_options(logits.device),
    )  # fmt: skip
    return out


@triton.jit
def _comparable(logits: tl.tensor) -> tl.tensor:
    """Padding may hold NaN, which would rank first for every expert and crowd real pairs out of the grid."""
    return tl.where(logits > LEAST, logits, LEAST)


@triton.jit(do_not_specialize=["count"])
def _route(
    logits: tl.tensor, ranked: tl.tensor, count: tl.tensor, sizes: tl.tensor, members: tl.tensor, scores: tl.tensor,
    E: tl.constexpr, BLOCK_E: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, LOGITS: tl.constexpr,
    BM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each expert finds its own rank in each row, so nothing is sorted. A tie goes to the lower number."""
    expert, rivals = tl.program_id(0), tl.arange(0, BLOCK_E)[None, :]
    size = tl.zeros((), tl.int32)
    wait_for_inputs(OVERLAP)
    for start in range(0, count, BM):
        rows = start + tl.arange(0, BM)
        live = rows < count
        logit = tl.load(logits + rows * LOGITS + expert, live & (expert < LOGITS), 0.0)
        own = _comparable(tl.load(ranked + rows * LOGITS + expert, live & (expert < E), 0.0))
        theirs = _comparable(tl.load(ranked + rows[:, None] * LOGITS + rivals, live[:, None] & (rivals < E), LEAST))
        rank = tl.sum(tl.where(rivals < expert, theirs >= own[:, None], theirs > own[:, None]).to(tl.int32), 1)
        chosen, own_pairs = live & (rank < TOP_K), rows * (TOP_K + SHARED) + rank
        if expert == E:
            chosen, own_pairs = live, rows * (TOP_K + SHARED) + TOP_K
        places = size + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(members + expert * count + places, own_pairs, chosen)
        tl.store(scores + own_pairs, logit, chosen)
        size += tl.sum(chosen.to(tl.int32))
    tl.store(sizes + expert, size)


@triton.jit
def _bias_and_keep_best_groups(
    logits: tl.tensor, bias: tl.tensor, out: tl.tensor, GROUPS: tl.constexpr, BEST: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    groups, members = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    experts, inside = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    biases, cells = tl.load(bias + experts, inside, LEAST / 4), tl.program_id(0) * GROUPS * SIZE + experts
    wait_for_inputs(OVERLAP)
    scores = tl.sigmoid(tl.load(logits + cells, inside, 0.0)) + biases
    if BEST < GROUPS:
        first, place = tl.max(scores, 1, return_indices=True, keep_dims=True)
        own = first + tl.max(tl.where(members == place, LEAST, scores), 1, keep_dims=True)
        beats = tl.where(tl.trans(groups) < groups, tl.trans(own) >= own, tl.trans(own) > own)
        scores = tl.where(tl.sum(beats.to(tl.int32), 1, keep_dims=True) < BEST, scores, LEAST)
    tl.store(out + cells, scores, inside)
