"""Sampling as an argmax."""

import math

import torch

from draftline.kernels.noise import gumbel
from draftline.kernels.records import SamplingState


def perturb(
    logits: torch.Tensor,
    state: SamplingState,
    slots: torch.Tensor,
    positions: torch.Tensor,
    token_ids: torch.Tensor | None = None,
) -> None:
    """Changes each sampling row so that its argmax is a sample of the token at its position."""
    ids = torch.arange(logits.shape[1]) if token_ids is None else token_ids
    for row, slot in enumerate(slots.tolist()):
        if temperature := float(state.temperature[slot]):
            limits = int(state.top_k[slot]), float(state.top_p[slot]), float(state.min_p[slot])
            scores = truncate(logits[row], temperature, *limits)
            logits[row] = scores + gumbel(state.noise_key[slot, None], positions[row, None], ids)[0]


def truncate(logits: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> torch.Tensor:
    """Applies temperature, top-k, top-p, then min-p to the last dimension. Ties with the last token kept stay."""
    scores = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
    if 0 < top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[..., -1:], -torch.inf)
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(dim=-1).cumsum(dim=-1)[..., :-1] < top_p).sum(dim=-1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(-1, last), -torch.inf)
    if min_p:
        scores = scores.masked_fill(scores < math.log(min_p), -torch.inf)
    return scores
