"""What DSpark and DFlash 2 add to a block drafter."""

import torch
from torch.nn import functional

from draftline.kernels.cpu.drafting.history import pick_drafts
from draftline.kernels.noise import gumbel
from draftline.kernels.records import Codebooks, History, SamplingState


def convolve(
    rows: torch.Tensor, base: torch.Tensor, dynamic: torch.Tensor, block: int, residual: torch.Tensor | None = None
) -> torch.Tensor:
    """Along each `block` rows, with zeros before them. Tap j weighs the row j earlier, by `base`, [taps, H], plus the
    later row's `dynamic`, [N, taps, groups of channels]."""
    width = rows.shape[1]
    weights = base + dynamic.float().repeat_interleave(width // dynamic.shape[2], dim=2)
    total = torch.zeros(rows.shape) if residual is None else residual.clone()
    for tap, weight in enumerate(weights.unbind(1)):
        total += weight * functional.pad(rows.view(-1, block, width), (0, 0, tap, 0))[:, :block].flatten(0, 1)
    return total.to(rows.dtype)


def walk_candidates(
    history: History,
    sampling: SamplingState,
    batch: torch.Tensor,
    logits: torch.Tensor,
    candidates: torch.Tensor,
    hidden: torch.Tensor,
    codebooks: Codebooks,
) -> None:
    """Drafts the candidate that best follows the token before it, from the newest token on, with the target's noise
    if the sequence samples. Rows are each entry's for the first draft, then for the second, and so on."""
    for entry, slot in enumerate(batch.tolist()):
        length, limit = int(history.lengths[slot]), int(history.draft_limit[slot])
        for position, row in enumerate(range(entry, len(logits), len(batch))[:limit], start=length):
            query = codebooks.predecessors[history.tokens[slot, position - 1]].float() * hidden[row]
            scores = logits[row] + codebooks.successors[candidates[row]].float() @ query
            if temperature := float(sampling.temperature[slot]):
                noise = gumbel(sampling.noise_key[slot, None], torch.tensor([position]), candidates[row])[0]
                scores = (scores - scores.max()) / temperature + noise
            history.tokens[slot, position] = candidates[row, scores.argmax()]


def pick_and_look_up(
    history: History,
    batch: torch.Tensor,
    logits: torch.Tensor,
    token_ids: torch.Tensor | None,
    step: int,
    table: torch.Tensor,
) -> torch.Tensor:
    """As `pick_drafts` for one step, but returns the drafts' rows of `table`."""
    return table[pick_drafts(history, batch, logits, token_ids, step)]
