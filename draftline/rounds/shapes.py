"""The decode rounds whose drafts follow the head's confidence. Each is a few more graphs to capture at start."""

from draftline.kernels.trees import BEAM
from draftline.rounds.spec import RoundSpec, size_class

_TREE_DEPTH = 8
_TREE_SIZES = {1: 31, 2: 15, 3: 15, 4: 15}
"""In drafts, by the batch's size class."""
_BUDGET_BATCHES = (16, 24, 32, 48, 64, 96, 128)
_BUDGETS = ((5, 4),)
"""The most drafts of a sequence, and the mean of its tokens."""


def tree_rounds(max_drafts: int, tree_drafts: int) -> list[RoundSpec]:
    depth = min(max_drafts, _TREE_DEPTH, tree_drafts // 2)
    sizes = {batch: min(size, tree_drafts, depth * BEAM) for batch, size in _TREE_SIZES.items() if depth}
    return [RoundSpec(batch, drafts=size, proposals=depth, tree=True) for batch, size in sizes.items()]


def budget_rounds(max_drafts: int, max_batch_size: int) -> list[RoundSpec]:
    batches = [min(batch, max_batch_size) for batch in _BUDGET_BATCHES if batch <= size_class(max_batch_size)]
    return [
        RoundSpec(batch, drafts=drafts, proposals=drafts, budget=batch * tokens)
        for batch in batches
        for drafts, tokens in _BUDGETS
        if drafts <= max_drafts
    ]
