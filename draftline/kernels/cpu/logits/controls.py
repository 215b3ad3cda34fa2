"""Bias, penalties, bans, guides and log-probabilities. `logits` is [entries, nodes, vocabulary]."""

from collections.abc import Iterator

import torch

from draftline.kernels.controls import (
    ANY_TOKEN,
    BIASED,
    GUIDED,
    MAX_TOP_LOG_PROBS,
    PENALISED,
    SCORED,
    Controls,
    Masks,
    stamp,
)
from draftline.kernels.records import History, Nodes
from draftline_ops.addresses import tensor_at


def await_masks(
    lengths: torch.Tensor,
    batch: torch.Tensor,
    slots: torch.Tensor,
    is_decoding: torch.Tensor,
    controls: Controls,
    masks: Masks,
) -> None:
    """Gives each guided entry its slot in `batch`, or the padding slot if its masks are late."""
    for entry, slot in _flagged(slots, controls, GUIDED):
        if is_decoding[entry]:
            is_ready = masks.stamps[slot] == stamp(int(controls.guide[slot]), int(lengths[slot]))
            batch[entry] = slot if is_ready else len(masks.stamps)


def adjust_logits(
    logits: torch.Tensor,
    raw: torch.Tensor,
    history: History,
    batch: torch.Tensor,
    is_decoding: torch.Tensor,
    nodes: Nodes,
    controls: Controls,
    masks: Masks,
) -> None:
    """Saves what will be scored in `raw`, then applies the bias, the penalties and the guide."""
    for entry, slot in _flagged(batch, controls, -1):
        own, flags = logits[entry], int(controls.flags[slot])
        if flags & SCORED:
            raw[entry] = own
        if flags & BIASED:
            own += controls.bias[slot]
        if flags & PENALISED:
            counts = controls.counts[slot].repeat(len(own), 1)
            for node, depth in enumerate(nodes.of(slot).depths[: len(own)].tolist()):
                drafts = _latest(history, slot, nodes, node, depth)
                counts[node] += torch.bincount(drafts[drafts >= 0], minlength=own.shape[1])[: own.shape[1]]
            own[:] = penalise(own, counts, *(float(strength[slot]) for strength in controls[1:4]))
        if flags & GUIDED:
            words = masks.bits[slot, : len(own)] if is_decoding[entry] else masks.bits[slot, -1:]
            allowed = (words[:, :, None] >> torch.arange(32, dtype=torch.int32) & 1).flatten(1)
            own.masked_fill_(allowed[:, : own.shape[1]] == 0, -torch.inf)


def penalise(
    logits: torch.Tensor, counts: torch.Tensor, repetition: float, presence: float, frequency: float
) -> torch.Tensor:
    repeated = torch.where(logits < 0, logits * repetition, logits / repetition)
    return torch.where(counts > 0, repeated - presence - frequency * counts, logits)


def ban_tokens(logits: torch.Tensor, history: History, batch: torch.Tensor, nodes: Nodes, controls: Controls) -> None:
    for entry, slot in enumerate(batch.tolist()):
        if count := int(controls.ban_count[slot]):
            width = int(controls.ban_width[slot])
            bans = tensor_at(int(controls.ban_addresses[slot]), (count, width), torch.int32, logits.device)
            for node, depth in enumerate(nodes.of(slot).depths[: logits.shape[1]].tolist()):
                latest, position = _latest(history, slot, nodes, node, width - 2), int(history.lengths[slot]) + depth
                logits[entry, node, banned(bans, latest, position)] = -torch.inf


def banned(bans: torch.Tensor, latest: torch.Tensor, position: int) -> torch.Tensor:
    """The tokens that may not stand at `position`, after the `latest` tokens."""
    before = bans[:, 2:]
    return bans[(position < bans[:, 0]) & ((before == latest) | (before == ANY_TOKEN)).all(dim=1), 1]


def count_tokens(batch: torch.Tensor, report: torch.Tensor, controls: Controls) -> None:
    """Adds the tokens just committed to the counts."""
    for entry, slot in _flagged(batch, controls, PENALISED):
        for token in report[entry, 2 : 2 + report[entry, 0]].tolist():
            controls.counts[slot, token] += 1


def score_tokens(
    raw: torch.Tensor,
    batch: torch.Tensor,
    report: torch.Tensor,
    paths: torch.Tensor | None,
    controls: Controls,
    scores: torch.Tensor,
) -> None:
    """For each token just committed: its log-probability, then those of the likeliest tokens, then their ids.
    Among equals the lowest id comes first."""
    for entry, slot in _flagged(batch, controls, SCORED):
        count, top = int(report[entry, 0]), int(controls.top_count[slot])
        logits, own = raw[entry, :count] if paths is None else raw[entry, paths[entry, :count]], scores[entry, :count]
        log_probs = logits.log_softmax(dim=1)
        own[:, :1] = log_probs.gather(1, report[entry, 2 : 2 + count, None].long())
        if top:
            ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
            own[:, 1 : 1 + top], own[:, 1 + MAX_TOP_LOG_PROBS :][:, :top] = log_probs.gather(1, ids), ids


def _flagged(slots: torch.Tensor, controls: Controls, flags: int) -> Iterator[tuple[int, int]]:
    for entry in (controls.flags[slots] & flags).nonzero()[:, 0].tolist():
        yield entry, int(slots[entry])


def _latest(history: History, slot: int, nodes: Nodes, node: int, count: int) -> torch.Tensor:
    """The node's own token and those before it, with -1 before the text's start."""
    nodes = nodes.of(slot)
    steps = nodes.depths[node] - torch.arange(count)
    positions = history.lengths[slot] - 1 + nodes.ancestors[node, steps.clamp(min=0)] + steps.clamp(max=0)
    return torch.where(positions >= 0, history.tokens[slot, positions.clamp(min=0)], -1)
