"""The bookkeeping between passes, each step in one launch."""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import History, RowIndex, Rows


@triton.jit(do_not_specialize=["capacity", "count", "id_shift"], do_not_specialize_on_alignment=["batch"])
def _locate(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, rope_shift: tl.tensor, batch: tl.tensor,
    entries: tl.tensor, offsets: tl.tensor, logical_offsets: tl.tensor, count: tl.tensor, id_shift: tl.tensor,
    skipped: tl.tensor, slots: tl.tensor, positions: tl.tensor, rope_rows: tl.tensor, ids: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)
    live = rows < count
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + tl.load(entries + rows, live, 0))
    length = tl.load(lengths + slot)
    position = length + tl.load(offsets + rows, live, 0)
    rope_row = length + tl.load(logical_offsets + rows, live, 0) + tl.load(rope_shift + slot)
    token = tl.load(tokens + slot * capacity + position + id_shift, live & (position + id_shift >= 0), -1)
    if skipped is not None:
        position -= tl.load(skipped + slot)
    tl.store(slots + rows, slot, live)
    tl.store(positions + rows, position, live)
    tl.store(rope_rows + rows, tl.maximum(rope_row, 0), live)
    tl.store(ids + rows, token, live)


def locate(
    history: History, lengths: torch.Tensor, index: RowIndex, id_shift: int = 0, skipped: torch.Tensor | None = None
) -> Rows:
    count = len(index.entries)
    rows = Rows(*(torch.empty_like(index.entries) for _ in Rows._fields))
    _locate[(triton.cdiv(count, 128),)](
        history.tokens, history.tokens.shape[1], lengths, history.rope_shift, *index, count, id_shift, skipped,
        *rows, **launch_options(lengths.device),
    )  # fmt: skip
    return rows


@triton.jit(
    do_not_specialize=["capacity", "accepted_width", "drafts"],
    do_not_specialize_on_alignment=["batch", "accepted", "counts", "report"],
)
def _commit(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, previous_lengths: tl.tensor, batch: tl.tensor,
    accepted: tl.tensor, accepted_width: tl.tensor, counts: tl.tensor, drafts: tl.tensor, report: tl.tensor,
    skipped: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    slot, count = tl.load(batch + row), tl.load(counts + row)
    length = tl.load(lengths + slot)
    report_row = report + row * (2 * WIDTH + 1)
    tl.store(previous_lengths + slot, length)
    tl.store(report_row, count)
    tl.store(report_row + 2 + WIDTH + places, -1, places < WIDTH - 1)
    if length < 0:
        tl.store(report_row + 1, -1)
    else:
        if skipped is not None:
            tl.atomic_add(skipped + slot, count, sem="relaxed")
        tail = tokens + slot * capacity + length + places
        drafted = tl.sum((tl.load(tail, places < drafts, -1) >= 0).to(tl.int32))
        new = tl.load(accepted + row * accepted_width + places, places < count, -1)
        tl.debug_barrier()
        tl.store(tail, new, places < count + WIDTH - 1)
        tl.store(lengths + slot, length + count)
        tl.store(report_row + 1, tl.maximum(drafted, count - 1))
        tl.store(report_row + 2 + places, new, places < count)


def commit(
    history: History,
    batch: torch.Tensor,
    accepted: torch.Tensor,
    counts: torch.Tensor,
    drafts: int,
    report: torch.Tensor,
    skipped: torch.Tensor | None = None,
) -> None:
    width = report.shape[1] // 2
    _commit[(len(batch),)](
        history.tokens, history.tokens.shape[1], history.lengths, history.previous_lengths,
        batch, accepted, accepted.stride(0), counts, drafts, report, skipped,
        width, triton.next_power_of_2(2 * width), num_warps=1, **launch_options(batch.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity", "step"], do_not_specialize_on_alignment=["batch"])
def _pick_drafts(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, draft_limit: tl.tensor, batch: tl.tensor,
    logits: tl.tensor, token_ids: tl.tensor, step: tl.tensor, out: tl.tensor, confidence: tl.tensor,
    STEPS: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, step = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0), step + tl.program_id(1)
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + tl.program_id(0))
    length, limit = tl.load(lengths + slot), tl.load(draft_limit + slot)
    best_score, best, mass = float("-inf"), 0, 0.0
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + row.to(tl.int64) * V + columns, columns < V, float("-inf"))
        score, column = tl.max(scores, 0, return_indices=True)
        best = tl.where(score > best_score, start + column, best)
        if confidence is not None:
            peak = tl.maximum(tl.maximum(score, best_score), -1e30)
            mass = mass * tl.exp(best_score - peak) + tl.sum(tl.exp(scores - peak))
        best_score = tl.maximum(score, best_score)
    if confidence is not None:
        tl.store(confidence + slot * STEPS + step, -tl.log(mass))
    if token_ids is not None:
        best = tl.load(token_ids + best)
    tl.store(out + row, best)
    tl.store(tokens + slot * capacity + length + step, best, step < limit)


def pick_drafts(
    history: History,
    batch: torch.Tensor,
    logits: torch.Tensor,
    token_ids: torch.Tensor | None,
    step: int,
    confidence: torch.Tensor | None = None,
) -> torch.Tensor:
    out, vocab = batch.new_empty(len(logits)), logits.shape[1]
    _pick_drafts[(len(batch), len(logits) // len(batch))](
        history.tokens, history.tokens.shape[1], history.lengths, history.draft_limit, batch, logits, token_ids, step,
        out, confidence, 0 if confidence is None else confidence.shape[1], vocab,
        min(triton.next_power_of_2(vocab), 16384), num_warps=16, **launch_options(batch.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["capacity"])
def _report_drafts(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, batch: tl.tensor, report: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + row)
    length = tl.load(lengths + slot)
    drafts = tl.load(tokens + slot * capacity + length + places, (places < WIDTH - 1) & (length >= 0), -1)
    tl.store(report + row * (2 * WIDTH + 1) + 2 + WIDTH + places, drafts, places < WIDTH - 1)


def report_drafts(history: History, batch: torch.Tensor, report: torch.Tensor) -> None:
    width = report.shape[1] // 2
    _report_drafts[(len(batch),)](
        history.tokens, history.tokens.shape[1], history.lengths, batch, report,
        width, triton.next_power_of_2(width), num_warps=1, **launch_options(batch.device),
    )  # fmt: skip


@triton.jit
def _scatter_words(inbox: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    wait_for_inputs(OVERLAP)
    count, place = tl.load(inbox), tl.zeros((), tl.int32)
    for start in range(0, count, BLOCK):
        writes = start + tl.arange(0, BLOCK)
        steps = tl.load(inbox + 1 + writes, writes < count, 0)
        values = tl.load(inbox + 1 + count + writes, writes < count)
        tl.store(words + place + tl.cumsum(steps, 0), values, writes < count)
        place += tl.sum(steps, 0)
    tl.debug_barrier()
    tl.store(inbox, 0)


def scatter_words(inbox: torch.Tensor, words: torch.Tensor) -> None:
    _scatter_words[(1,)](inbox, words, 2048, num_warps=8, **launch_options(inbox.device, overlap=False))
