"""What both kernels that share out a round's tokens have in common."""

from typing import NamedTuple

import torch

LEAST_LOG_PROB, STEPS_PER_NAT = -15.0, 64
"""A draft's confidence is held above the one and rounded to the other, so that drafts are ranked by integers."""


class Shares(NamedTuple):
    """Whose the tokens of a round with a budget are. All are int32."""

    starts: torch.Tensor
    """Each entry's first token, then the budget."""
    entries: torch.Tensor
    offsets: torch.Tensor
    """By token, as in `RowIndex`."""
    logit_tokens: torch.Tensor
    """[entries, width]. An entry's last token stands in for the drafts that it lacks."""
