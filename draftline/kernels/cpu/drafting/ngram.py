"""Finds the end of a sequence's text earlier in that text."""

import torch

from draftline.kernels.records import History

LONGEST_MATCH = 4


def match_ending(history: History, slots: torch.Tensor) -> torch.Tensor:
    """For each slot, where the longest, then latest, earlier occurrence of its last tokens ends; -1 for none."""
    lengths = history.lengths[slots, None].long().clamp(min=1)
    text = history.tokens[slots, : int(lengths.max())]
    places = torch.arange(text.shape[1])
    matching, matched = places < lengths - 1, torch.zeros_like(text)
    for back in range(LONGEST_MATCH):
        wanted = text.gather(1, (lengths - 1 - back).clamp(min=0))
        matching = matching & (text.roll(back, dims=1) == wanted) & (wanted >= 0) & (places >= back)
        matched += matching
    score, end = (matched * len(places) + places).max(dim=1)
    return torch.where(score >= len(places), end, -1).int()
