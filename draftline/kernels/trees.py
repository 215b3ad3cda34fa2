"""What both sets of kernels for trees share."""

from typing import NamedTuple

import torch

BEAM = 8
"""The nodes that a dynamic tree grows at each level."""
GROUPS = 512
"""Columns of logits that lie a multiple of it apart are a group, of which only the best can become a node. That loses
few, and spares a search through the vocabulary for each."""
LARGEST_LOGIT = 1e30
"""Logits are held within it, and NaN counts as the least, so that any logits give a tree."""


class Candidates(NamedTuple):
    """By slot: the root, then `BEAM` nodes for each level. A level's first lies on the chain of best guesses."""

    ids: torch.Tensor
    scores: torch.Tensor
    """float32: the log of the probability of the node's whole path."""
    ancestors: torch.Tensor
    """[slots, nodes, depth + 1], as in `Nodes`."""


class Verdicts(NamedTuple):
    """By entry: the path that a tree's sequence takes."""

    accepted: torch.Tensor
    counts: torch.Tensor
    paths: torch.Tensor
    on_chain: torch.Tensor
    """How many of the path's drafts are the tree's first nodes."""
    moves: torch.Tensor
    """[3, entries, 2, depth + 1]: where each step of the path lies and where it belongs, among the pass's tokens,
    the cache's cells, and those of the sliding layers."""
