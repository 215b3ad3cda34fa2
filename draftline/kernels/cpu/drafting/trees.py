"""Grows trees of drafts, and follows the path that the target takes through them."""

import torch
from torch.nn import functional

from draftline.kernels.records import History, Nodes, cache_cells
from draftline.kernels.trees import BEAM, GROUPS, LARGEST_LOGIT, Candidates, Verdicts


def grow_trees(
    candidates: Candidates,
    batch: torch.Tensor,
    logits: torch.Tensor,
    token_ids: torch.Tensor | None,
    hidden: torch.Tensor,
    level: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fills a level, counted from 0, with the likeliest children of the nodes before it, whose rows `logits` and
    `hidden` have. Returns the new nodes' ids, and their parents' rows of `hidden`."""
    first, rows = 1 + level * BEAM, len(logits) // len(batch)
    finite = logits.nan_to_num(-LARGEST_LOGIT).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
    padded = functional.pad(finite.log_softmax(dim=1), (0, -logits.shape[1] % GROUPS), value=-torch.inf)
    bests, members = padded.unflatten(1, (-1, GROUPS)).max(dim=1)
    bests, groups = bests.topk(BEAM)
    log_probs, columns = (part.view(len(batch), -1) for part in (bests, members.gather(1, groups) * GROUPS + groups))
    ids, parent_rows = [], []
    for entry, slot in enumerate(batch.tolist()):
        scores = log_probs[entry] + candidates.scores[slot, first - rows : first].repeat_interleave(BEAM)
        others = 1 + scores[1:].argsort(descending=True, stable=True)[: BEAM - 1]
        chosen, nodes = torch.cat([others.new_zeros(1), others]), torch.arange(first, first + BEAM)
        ids.append(columns[entry, chosen].int() if token_ids is None else token_ids[columns[entry, chosen]])
        parent_rows.append(entry * rows + chosen // BEAM)
        paths = candidates.ancestors[slot, first - rows + chosen // BEAM]
        paths[:, level + 1 :] = nodes[:, None]
        for table, values in zip(candidates, (ids[-1], scores[chosen], paths), strict=True):
            table[slot, nodes] = values
    return torch.cat(ids), hidden[torch.cat(parent_rows)]


def prune_trees(candidates: Candidates, history: History, batch: torch.Tensor, nodes: Nodes, depth: int) -> None:
    """Writes the chain of best guesses as the first drafts, and the others of the first `depth` levels after it,
    likeliest first. No node is likelier than its parent, so any number of leading drafts are a tree."""
    for slot in batch[history.lengths[batch] >= 0].tolist():
        own, length = nodes.of(slot), int(history.lengths[slot])
        scores = candidates.scores[slot, : 1 + depth * BEAM].clone()
        scores[0] = scores[1::BEAM] = torch.inf
        order = scores.argsort(descending=True, stable=True)
        kept = order[: nodes.per_slot]
        history.tokens[slot, length : length + len(kept) - 1] = candidates.ids[slot, kept[1:]]
        own.depths[:] = (kept + BEAM - 1) // BEAM
        own.ancestors[:] = order.argsort()[candidates.ancestors[slot, kept]]


def follow_trees(
    drafts: torch.Tensor,
    chosen: torch.Tensor,
    nodes: Nodes,
    batch: torch.Tensor,
    lengths: torch.Tensor,
    logit_tokens: torch.Tensor,
    block_table: torch.Tensor,
    sliding_table: torch.Tensor | None,
    verdicts: Verdicts,
) -> None:
    """Finds the first of the deepest nodes whose whole path the target has `chosen`. `drafts`, `chosen` and
    `logit_tokens` have a row for each entry."""
    steps = torch.arange(nodes.ancestors.shape[1])
    for entry, slot in enumerate(batch.tolist()):
        depths, ancestors = nodes.of(slot).depths[: chosen.shape[1]], nodes.of(slot).ancestors[: chosen.shape[1]]
        agrees = drafts[entry, ancestors[:, 1:] - 1] == chosen[entry, ancestors[:, :-1]]
        depth, deepest = ((agrees | (steps[1:] > depths[:, None])).all(dim=1) * depths).max(dim=0)
        path = verdicts.paths[entry, : len(steps)] = ancestors[deepest]
        verdicts.accepted[entry, : len(steps)], verdicts.counts[entry] = chosen[entry, path], depth + 1
        verdicts.on_chain[entry] = (path == steps)[1:].sum()
        ends = torch.stack([path, torch.minimum(steps, depth)]) * (steps <= depth)
        verdicts.moves[0, entry] = logit_tokens[entry, 0] + ends
        for kind, table in enumerate((block_table, sliding_table), start=1):
            if table is not None:
                verdicts.moves[kind, entry] = cache_cells(table, batch[entry], lengths[slot] - 1 + ends)


def move_rows(planes: torch.Tensor, moves: torch.Tensor) -> None:
    """In each of the [planes, rows, width], from `moves[:, 0]` to `moves[:, 1]`."""
    planes = planes.view(torch.uint8)
    planes[:, moves[:, 1].flatten()] = planes[:, moves[:, 0].flatten()]
