"""Attention as a draft step has it: over the text up to an anchor, and over that anchor's own chain of drafts.

The first part is ordinary causal attention, so FlashAttention runs it. The chain is folded in through the
log of the softmax's sum. Given the folded output and sum, the causal backward pass is exact as it stands.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from draftline.kernels.records import upload


class Spans(NamedTuple):
    """Where each packed sequence starts, then the total. Its queries stand at its last keys."""

    queries: np.ndarray
    keys: np.ndarray
    flash_arguments: tuple[torch.Tensor, torch.Tensor, int, int]

    @classmethod
    def of(cls, query_counts: np.ndarray, key_counts: np.ndarray, device: torch.device) -> "Spans":
        queries, keys = (np.cumsum([0, *counts]) for counts in (query_counts, key_counts))
        longest = int(query_counts.max()), int(key_counts.max())
        return cls(queries, keys, (upload(queries, device), upload(keys, device), *longest))


def attend(
    queries: torch.Tensor,
    context: tuple[torch.Tensor, torch.Tensor],
    chain: list[tuple[torch.Tensor, torch.Tensor]],
    spans: Spans,
) -> torch.Tensor:
    """Queries are [anchors, heads, D]. Keys and values are [tokens, KV heads, D]; the chain has one an anchor."""
    stacked = [torch.stack([link[part] for link in chain])[:, :, :, None] if chain else None for part in (0, 1)]
    return _Attention.apply(queries.contiguous(), *(part.contiguous() for part in context), *stacked, spans)


class _Attention(torch.autograd.Function):
    """The chain is [links, anchors, KV heads, 1, D], to broadcast over each KV head's group of queries."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        queries, keys, values, chain_keys, chain_values, spans = arguments
        out, log_sum, ctx.flash_state = _causal(queries, keys, values, spans)
        shares = None
        if chain_keys is not None:
            grouped = (len(queries), keys.shape[1], -1, queries.shape[2])
            scores = _dot(queries.view(grouped), chain_keys) * queries.shape[2] ** -0.5
            scores = torch.cat([log_sum.T.reshape(scores[:1].shape), scores])
            folded = scores.logsumexp(0)
            all_shares = (scores - folded).exp_().to(out.dtype)
            shares, log_sum = all_shares[1:], folded.flatten(1).T.contiguous()
            out = (shares * chain_values).sum(0).addcmul_(all_shares[0], out.view(grouped)).view(queries.shape)
        ctx.spans = spans
        ctx.save_for_backward(queries, keys, values, chain_keys, chain_values, out, log_sum, shares)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        queries, keys, values, chain_keys, chain_values, out, log_sum, shares = ctx.saved_tensors
        gradient = gradients[0].contiguous()
        to_queries, *to_context = _causal_backward(
            gradient, queries, keys, values, out, log_sum, ctx.spans, ctx.flash_state
        )
        if chain_keys is None:
            return to_queries, *to_context, None, None, None
        grouped = (len(queries), keys.shape[1], -1, queries.shape[2])
        gradient = gradient.view(grouped)
        advantage = _dot(gradient, chain_values) - _dot(gradient, out.view(grouped))
        to_scores = (advantage * queries.shape[2] ** -0.5).to(shares.dtype) * shares
        to_queries = to_queries + (to_scores * chain_keys).sum(0).view(queries.shape)
        to_keys, to_values = to_scores * queries.view(grouped), shares * gradient
        return to_queries, *to_context, to_keys.sum(3, keepdim=True), to_values.sum(3, keepdim=True), None


def _dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left * right).sum(-1, keepdim=True, dtype=torch.float32)


def _causal(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, spans: Spans
) -> tuple[torch.Tensor, torch.Tensor, tuple[torch.Tensor, ...]]:
    """The output, the log of each softmax's sum as [heads, anchors], and what FlashAttention's backward wants."""
    if queries.is_cuda:
        flash = torch.ops.aten._flash_attention_forward
        out, log_sum, *state, _ = flash(queries, keys, values, *spans.flash_arguments, 0.0, True, False)
        return out, log_sum, tuple(state)
    out, log_sum = torch.empty_like(queries), torch.empty(queries.shape[1], len(queries))
    values = _per_query_head(values, queries)
    for asking, seen, scores in _scores(queries, _per_query_head(keys, queries), spans):
        log_sum[:, asking] = scores.logsumexp(2)
        out[asking] = (scores.softmax(2) @ values[:, seen]).transpose(0, 1)
    return out, log_sum, ()


def _causal_backward(
    gradient: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    out: torch.Tensor,
    log_sum: torch.Tensor,
    spans: Spans,
    flash_state: tuple[torch.Tensor, ...],
) -> tuple[torch.Tensor, ...]:
    if queries.is_cuda:
        flash = torch.ops.aten._flash_attention_backward
        return flash(gradient, queries, keys, values, out, log_sum, *spans.flash_arguments, 0.0, True, *flash_state)
    wide_keys, wide_values = _per_query_head(keys, queries), _per_query_head(values, queries)
    to_queries, to_keys, to_values = map(torch.empty_like, (queries, wide_keys, wide_values))
    baseline, gradient = _dot(gradient, out).transpose(0, 1), gradient.transpose(0, 1).float()
    for asking, seen, scores in _scores(queries, wide_keys, spans):
        shares = (scores - log_sum[:, asking, None]).exp()
        advantage = gradient[:, asking] @ wide_values[:, seen].mT - baseline[:, asking]
        to_scores = shares * advantage * queries.shape[2] ** -0.5
        to_queries[asking] = (to_scores @ wide_keys[:, seen]).transpose(0, 1)
        to_keys[:, seen] = to_scores.mT @ queries[asking].transpose(0, 1).float()
        to_values[:, seen] = shares.mT @ gradient[:, asking]
    narrowed = (wide.unflatten(0, (keys.shape[1], -1)).sum(1).transpose(0, 1) for wide in (to_keys, to_values))
    return to_queries, *(part.to(keys.dtype) for part in narrowed)


def _per_query_head(rows: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
    return rows.transpose(0, 1).repeat_interleave(queries.shape[1] // rows.shape[1], dim=0).float()


def _scores(queries: torch.Tensor, keys: torch.Tensor, spans: Spans) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    scaled = queries.transpose(0, 1).float() * queries.shape[2] ** -0.5
    for sequence in range(len(spans.queries) - 1):
        asking, seen = (slice(*starts[sequence : sequence + 2].tolist()) for starts in (spans.queries, spans.keys))
        scores = scaled[:, asking] @ keys[:, seen].mT
        _, query_count, key_count = scores.shape
        yield asking, seen, scores + torch.full((query_count, key_count), -torch.inf).triu(key_count - query_count + 1)
