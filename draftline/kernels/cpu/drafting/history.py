"""Reads and extends the sequences' tokens where they live, so that the host need not see them."""

import torch

from draftline.kernels.records import History, RowIndex, Rows


def locate(
    history: History, lengths: torch.Tensor, index: RowIndex, id_shift: int = 0, skipped: torch.Tensor | None = None
) -> Rows:
    """Resolves an index against `lengths`. A row's id is the token `id_shift` places after it, and it is cached
    `skipped` places early."""
    slots = index.slots[index.entries]
    positions = lengths[slots] + index.offsets
    rope_rows = (lengths[slots] + index.logical_offsets + history.rope_shift[slots]).clamp(min=0)
    ids = history.tokens[slots, (positions + id_shift).clamp(min=0)]
    cached = positions if skipped is None else positions - skipped[slots]
    return Rows(slots, cached, rope_rows, torch.where(positions + id_shift >= 0, ids, -1))


def commit(
    history: History,
    batch: torch.Tensor,
    accepted: torch.Tensor,
    counts: torch.Tensor,
    drafts: int,
    report: torch.Tensor,
    skipped: torch.Tensor | None = None,
) -> None:
    """Appends each sequence's first `counts` accepted tokens, clears all places for drafts after them, and adds the
    count to `skipped`.

    A report row is the count, how many of the `drafts` places held a draft (at least those that passed; -1 for
    padding), the tokens, and room for the next drafts.
    """
    width = report.shape[1] // 2
    report[: len(batch), 2 + width :] = -1
    for row, (slot, count) in enumerate(zip(batch.tolist(), counts.tolist(), strict=True)):
        length = history.previous_lengths[slot] = int(history.lengths[slot])
        report[row, 0] = count
        if length < 0:
            report[row, 1] = -1
            continue
        if skipped is not None:
            skipped[slot] += count
        tail = history.tokens[slot, length : length + count + width - 1]
        report[row, 1] = max(int((tail[:drafts] >= 0).sum()), count - 1)
        tail.fill_(-1)
        tail[:count] = report[row, 2 : 2 + count] = accepted[row, :count]
        history.lengths[slot] = length + count


def pick_drafts(
    history: History,
    batch: torch.Tensor,
    logits: torch.Tensor,
    token_ids: torch.Tensor | None,
    step: int,
    confidence: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes each row's best column, whose id `token_ids` gives, as its sequence's draft number `step`.
    Rows past the batch's go through it again, for the next steps. `confidence` gets the drafts' log-probabilities,
    by slot and step."""
    best = logits.argmax(dim=1).int()
    ids = best if token_ids is None else token_ids[best]
    for number, drafts in enumerate(ids.split(len(batch)), start=step):
        if confidence is not None:
            confidence[batch, number] = logits.split(len(batch))[number - step].log_softmax(dim=1).amax(dim=1)
        wanted = number < history.draft_limit[batch]
        history.tokens[batch[wanted], history.lengths[batch[wanted]] + number] = drafts[wanted]
    return ids


def report_drafts(history: History, batch: torch.Tensor, report: torch.Tensor) -> None:
    width, lengths = report.shape[1] // 2, history.lengths[batch, None]
    drafts = history.tokens[batch[:, None], lengths.clamp(min=0) + torch.arange(width - 1)]
    report[: len(batch), 2 + width :] = torch.where(lengths >= 0, drafts, -1)


def scatter_words(inbox: torch.Tensor, words: torch.Tensor) -> None:
    """`inbox` is a count, so many steps from one place in `words` to the next, then the values. It is left empty."""
    if count := int(inbox[0]):
        steps, values = inbox[1 : 1 + 2 * count].clone().view(2, count)
        words[steps.cumsum(0)] = values
        inbox[0] = 0
