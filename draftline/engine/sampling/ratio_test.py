"""Judges a client's drafts by the ratio of the target's probability to the client's."""

import dataclasses

import torch

from draftline.engine.sequence import Sequence
from draftline.kernels import noise
from draftline.kernels.cpu.logits.sampling import truncate
from draftline.kernels.records import upload


def force_ratio_test(logits: torch.Tensor, sequence: Sequence) -> None:
    """Leaves one possible token in each draft's row: the draft if it passes, else what replaces it.

    With a random bar, and the replacement drawn from what the target has beyond the client, the token
    follows the target's distribution exactly.
    """
    drafts, sampling, device = sequence.request.client_drafts, sequence.request.sampling, logits.device
    assert drafts and drafts.logits is not None
    is_greedy = not sampling.temperature
    if is_greedy and drafts.threshold is None:  # Only the argmax keeps a greedy answer greedy.
        return
    if is_greedy:
        sampling = dataclasses.replace(sampling, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    rows, ids = logits[: len(drafts.ids)], upload(drafts.ids, device, torch.int64)[:, None]
    target, client = (
        truncate(scores, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p).softmax(dim=1)
        for scores in (rows, upload(drafts.logits, device, torch.float32))
    )

    # A key of its own: the client may have drawn its drafts from us, with this request's seed.
    key = upload([noise.noise_key(sampling.seed, -1 - sequence.index)], device, torch.int64)
    positions = sequence.prompt_length + torch.arange(len(rows), device=device)
    vocabulary = torch.arange(rows.shape[1] + 1, device=device)
    bar = drafts.threshold or noise.uniform(key, positions, vocabulary[-1:])
    passes = target.gather(1, ids) > bar * client.gather(1, ids)
    surplus = (target - client).clamp(min=0)
    surplus = torch.where(surplus.any(dim=1, keepdim=True), surplus, target)
    scores = rows if is_greedy else surplus.log() + noise.gumbel(key, positions, vocabulary[:-1])
    chosen = torch.where(passes, ids, scores.argmax(dim=1, keepdim=True))
    rows.fill_(-torch.inf).scatter_(1, chosen, 0.0)
