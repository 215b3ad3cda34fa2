"""Shares a round's tokens out among its sequences."""

import torch

from draftline.kernels.budgets import LEAST_LOG_PROB, STEPS_PER_NAT, Shares
from draftline.kernels.records import History


def share_budget(history: History, confidence: torch.Tensor, slots: torch.Tensor, shares: Shares) -> None:
    """Each entry gets its newest token, and the other tokens go to the drafts most likely to pass. Of equals, earlier
    drafts come first, and then earlier entries. The drafts that are left out become -1."""
    count, width = shares.logit_tokens.shape
    lengths, steps = history.lengths[slots, None], torch.arange(width - 1)
    places = slots[:, None], lengths.clamp(min=0) + steps
    drafts = torch.where(lengths >= 0, history.tokens[places], -1)
    own = torch.where(drafts >= 0, confidence[slots, : width - 1], LEAST_LOG_PROB)
    doubts = (own.nan_to_num(LEAST_LOG_PROB).clamp(LEAST_LOG_PROB, 0) * -STEPS_PER_NAT).int().cumsum(dim=1)
    ranks = doubts.T.flatten().argsort(stable=True).argsort().view(-1, count).T
    is_kept = ranks < len(shares.entries) - count
    history.tokens[places] = torch.where(is_kept, drafts, -1)

    runs = 1 + is_kept.sum(dim=1)
    shares.starts[:] = torch.cat([runs.new_zeros(1), runs.cumsum(0)])
    shares.entries[:] = torch.arange(count).repeat_interleave(runs)
    shares.offsets[:] = torch.arange(len(shares.entries)) - shares.starts[shares.entries] - 1
    shares.logit_tokens[:] = shares.starts[:-1, None] + torch.minimum(torch.arange(width), runs[:, None] - 1)
