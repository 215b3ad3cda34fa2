"""The decode rounds whose drafts follow the head's confidence. Each is a few more graphs to capture at start."""

from draftline.kernels.trees import BEAM
from draftline.rounds.spec import RoundSpec, size_class

_TREES = ((1, 31, 8), (1, 15, 6), (2, 15, 6))
"""Batch, drafts and depth. Past 32 rows a small model's products slow down by more than a tree gains."""
_BUDGET_BATCHES = (16, 24, 32, 48, 64, 96, 128)
_BUDGET_DRAFTS, _BUDGET_TOKENS = 5, 4
"""For each sequence: the most drafts, and the mean of its tokens."""


def tree_rounds(max_drafts: int, tree_drafts: int, max_batch_size: int) -> list[RoundSpec]:
    deepest = min(max_drafts, tree_drafts // 2)
    specs = (
        RoundSpec(batch, drafts=min(drafts, tree_drafts, deepest * BEAM), proposals=min(depth, deepest), tree=True)
        for batch, drafts, depth in _TREES
        if deepest and batch <= max_batch_size
    )
    return list(dict.fromkeys(specs))


def budget_rounds(max_drafts: int, max_batch_size: int) -> list[RoundSpec]:
    drafts = min(_BUDGET_DRAFTS, max_drafts)
    batches = (min(batch, max_batch_size) for batch in _BUDGET_BATCHES if batch <= size_class(max_batch_size))
    specs = [RoundSpec(batch, drafts=drafts, proposals=drafts, budget=batch * _BUDGET_TOKENS) for batch in batches]
    return specs if drafts >= _BUDGET_TOKENS else []
