"""The five ops in PyTorch: the CPU implementation, and on any device the oracle for the kernels.

Unlike the kernels, these read lengths, slots and tables on the host and raise when one is out of range.
"""

import torch
from torch import Tensor

from draftline_ops.addresses import tensor_at
from draftline_ops.checks import (
    FLOATS,
    INT32,
    INT64,
    AtLeast,
    check_batch,
    check_range,
    check_tensor,
    check_values,
)

UNUSED_CELL = 1


def accept_greedy(
    logits: Tensor,
    draft_tokens: Tensor,
    target_tokens: Tensor,
    num_drafts: int,
    batch_size: int,
    num_context: int,
    vocab_size: int,
) -> tuple[Tensor, Tensor]:
    """Keep the drafts that match the target's argmax, then the target's own next token."""
    check_batch(num_drafts, batch_size, num_context)
    check_range("vocabSize", vocab_size, 1)
    device, num_generation, width = logits.device, batch_size - num_context, num_drafts + 1
    num_rows = num_context + num_generation * width
    check_tensor("logits", logits, FLOATS, [num_rows, vocab_size], device, strided_rows=True)
    check_tensor("draftTokens", draft_tokens, INT32, [num_generation * num_drafts], device)
    check_tensor("targetTokens", target_tokens, INT32, [AtLeast(num_rows)], device)

    accepted = target_tokens.new_full((batch_size, width), UNUSED_CELL)
    counts = target_tokens.new_ones(batch_size)
    if batch_size == 0:
        return accepted, counts
    target_tokens[:num_rows] = logits.argmax(dim=1)
    targets = target_tokens[num_context:num_rows].view(num_generation, width)
    matched = _count_leading(targets[:, :-1] == draft_tokens.view(num_generation, num_drafts))
    accepted[:num_context, 0] = target_tokens[:num_context]
    accepted[num_context:] = targets.where(torch.arange(width, device=device) <= matched, UNUSED_CELL)
    counts[num_context:] += matched[:, 0]
    return accepted, counts


def accept_relaxed(
    slot_ids: Tensor,
    top_values: Tensor,
    top_ids: Tensor,
    draft_tokens: Tensor,
    slot_deltas: Tensor,
    counts: Tensor,
    accepted: Tensor,
    num_drafts: int,
    batch_size: int,
    num_context: int,
    top_k: int,
    thinking_delta: float,
    begin_thinking: int,
    end_thinking: int,
) -> tuple[Tensor, Tensor]:
    """Keep the drafts within a slot's delta of the best probability, then follow the thinking markers."""
    check_batch(num_drafts, batch_size, num_context)
    check_range("relaxedTopK", top_k, 1)
    device, num_generation, width = slot_ids.device, batch_size - num_context, num_drafts + 1
    check_tensor("reqSlotIds", slot_ids, INT32 + INT64, [AtLeast(batch_size)], device)
    check_tensor("topKValue", top_values, FLOATS, [num_generation, width, top_k], device)
    check_tensor("topKIndices", top_ids, INT64, [num_generation, width, top_k], device)
    check_tensor("draftTokens", draft_tokens, INT32, [num_generation, num_drafts], device)
    check_tensor("mtpRelaxedDelta", slot_deltas, [torch.float32], [AtLeast(0)], device)
    check_tensor("numAcceptedTokens", counts, INT32, [batch_size], device)
    check_tensor("acceptedTokens", accepted, INT32, [batch_size, width], device)
    if batch_size == 0:
        return accepted, counts
    slots = slot_ids[:batch_size].long()
    check_values("reqSlotIds", slots.tolist(), 0, len(slot_deltas) - 1)

    columns = torch.arange(width, device=device)
    if num_generation:
        values = top_values[:, :-1].float()
        too_unlikely = values < values[..., :1] - slot_deltas[slots[num_context:], None, None]
        too_unlikely[..., 0] = False
        is_candidate = too_unlikely.cumsum(dim=2) == 0
        matched = _count_leading((is_candidate & (top_ids[:, :-1] == draft_tokens[..., None])).any(dim=2))
        rows = accepted[num_context:]
        rows[:, :-1] = draft_tokens.where(columns[:-1] < matched, rows[:, :-1])
        rows.scatter_(1, matched, top_ids[..., 0].gather(1, matched).int())
        counts[num_context:] = matched[:, 0] + 1

    emitted = columns < counts[:, None]
    last_begin = columns.where(emitted & (accepted == begin_thinking), -1).amax(dim=1)
    last_end = columns.where(emitted & (accepted == end_thinking), -1).amax(dim=1)
    slot_deltas[slots[last_end >= 0]] = 0.0
    slot_deltas[slots[last_begin > last_end]] = thinking_delta
    return accepted, counts


def update_windows(
    input_ids: Tensor,
    seq_lens: Tensor,
    hidden: Tensor,
    hidden_addresses: Tensor,
    token_addresses: Tensor,
    counts: Tensor,
    window_size: int,
    batch_size: int,
    num_context: int,
    hidden_size: int,
) -> tuple[Tensor, Tensor]:
    """Slide the tokens that the target consumed, and their hidden rows, into each request's window."""
    check_batch(window_size, batch_size, num_context)
    _check_packed_batch(input_ids, seq_lens, hidden_addresses, token_addresses, counts, batch_size)
    check_range("hiddenSize", hidden_size, 1)
    check_tensor("targetModelHiddenStates", hidden, FLOATS, [len(input_ids), hidden_size], input_ids.device)
    spans = _request_spans(seq_lens, len(input_ids))
    if window_size == 0:
        return hidden_addresses, token_addresses

    consumed = seq_lens[:num_context].tolist() + counts[num_context:].tolist()
    for span, count in zip(spans, consumed, strict=True):
        check_range("each of numAcceptedTokens", count, 0, span.stop - span.start)
    for source, addresses in ((input_ids, token_addresses), (hidden, hidden_addresses)):
        for span, count, address in zip(spans, consumed, addresses[:batch_size].tolist(), strict=True):
            window = _window_at(address, window_size, source)
            newest = source[span][:count][-window_size:]
            window.copy_(torch.cat([window[len(newest) :], newest]))
    return hidden_addresses, token_addresses


def prepare_drafter_inputs(
    input_ids: Tensor,
    seq_lens: Tensor,
    hidden_addresses: Tensor,
    token_addresses: Tensor,
    hidden: Tensor,
    accepted: Tensor,
    counts: Tensor,
    out_ids: Tensor,
    out_hidden: Tensor,
    window_size: int,
    batch_size: int,
    num_context: int,
    hidden_size: int,
) -> tuple[Tensor, Tensor]:
    """Pack the drafter's rows: each hidden row beside the token that follows it."""
    check_batch(window_size, batch_size, num_context)
    _check_packed_batch(input_ids, seq_lens, hidden_addresses, token_addresses, counts, batch_size)
    check_range("hiddenSize", hidden_size, 1)
    device, num_out = input_ids.device, len(input_ids) - (batch_size - num_context)
    check_tensor("hiddenStates", hidden, FLOATS, [len(input_ids), hidden_size], device)
    check_tensor("acceptedTokens", accepted, INT32, [batch_size, window_size + 1], device)
    check_tensor("returnInputIds", out_ids, INT32, [AtLeast(num_out)], device)
    check_tensor("returnHiddenStates", out_hidden, [hidden.dtype], [AtLeast(num_out), hidden_size], device)
    spans = _request_spans(seq_lens, len(input_ids))
    check_values("seqLens (generation)", seq_lens[num_context:].tolist(), window_size + 1, window_size + 1)
    check_values("numAcceptedTokens", counts[num_context:].tolist(), 1, window_size + 1)

    for request, span in enumerate(spans[:num_context]):
        out_ids[span] = torch.cat([input_ids[span][1:], accepted[request, :1]])
        out_hidden[span] = hidden[span]
    if window_size == 0 or num_context == batch_size:
        return out_ids, out_hidden

    generation = slice(num_context, batch_size)
    tokens = [_window_at(at, window_size, input_ids) for at in token_addresses[generation].tolist()]
    rows = [_window_at(at, window_size, hidden) for at in hidden_addresses[generation].tolist()]
    newest = accepted[generation].gather(1, counts[generation, None].long() - 1)
    out = slice(spans[num_context].start, spans[num_context].start + len(rows) * window_size)
    out_ids[out] = torch.cat([torch.stack(tokens)[:, 1:], newest], dim=1).flatten()
    out_hidden[out] = torch.cat(rows)
    return out_ids, out_hidden


def extract_tree_tokens(
    new_tokens: Tensor,
    tree_tokens: Tensor,
    gather: Tensor,
    top_k: Tensor,
    cumsum: Tensor,
    step: int,
    batch_size: int,
    tree_depth: int,
    tree_size: int,
    max_top_k: int,
) -> None:
    """Write one level of a draft tree from the drafter's best tokens at the level above."""
    check_range("batchSize", batch_size, 0)
    check_range("maxDraftLen", tree_depth, 1)
    check_range("curDraftIdx", step, 0, tree_depth - 1)
    check_range("maxTotalDraftTokens", tree_size, 1)
    check_range("maxTopK", max_top_k, 1)
    device, num_sources = new_tokens.device, 1 if step == 0 else tree_size + 1
    check_tensor("newDraftTokens", new_tokens, INT64, [batch_size, num_sources, max_top_k], device)
    check_tensor("draftTokensBuffer", tree_tokens, INT64, [AtLeast(batch_size), tree_size + 1], device)
    check_tensor("tokensGatherIdxForDrafterModel", gather, INT32, [AtLeast(1)], device)
    check_tensor("topKList", top_k, INT32, [len(gather)], device)
    check_tensor("draftTokensIndicesCumsum", cumsum, INT32, [tree_depth + 1], device)
    if batch_size == 0:
        return
    parents, child_counts, first = gather.tolist(), top_k.tolist(), int(cumsum[step])
    check_values("tokensGatherIdxForDrafterModel", parents, 0, num_sources - 1)
    check_values("topKList", child_counts, 0, max_top_k)
    check_range("draftTokensIndicesCumsum[curDraftIdx]", first, 0, tree_size + 1 - sum(child_counts))

    children = [new_tokens[:, parent, :count] for parent, count in zip(parents, child_counts, strict=True)]
    tree_tokens[:batch_size, first : first + sum(child_counts)] = torch.cat(children, dim=1)


def _count_leading(flags: Tensor) -> Tensor:
    """The length of each row's run of True from the left, as a column."""
    return flags.cumprod(dim=1).sum(dim=1, keepdim=True)


def _check_packed_batch(
    input_ids: Tensor,
    seq_lens: Tensor,
    hidden_addresses: Tensor,
    token_addresses: Tensor,
    counts: Tensor,
    batch_size: int,
) -> None:
    device = input_ids.device
    check_tensor("inputIds", input_ids, INT32, [AtLeast(batch_size)], device)
    check_tensor("seqLens", seq_lens, INT32, [batch_size], device)
    check_tensor("mtpPastHiddenStatesPtrs", hidden_addresses, INT64, [AtLeast(batch_size)], device)
    check_tensor("mtpPastTokensPtrs", token_addresses, INT64, [AtLeast(batch_size)], device)
    check_tensor("numAcceptedTokens", counts, INT32, [batch_size], device)


def _request_spans(seq_lens: Tensor, num_rows: int) -> list[slice]:
    lengths, ends = seq_lens.tolist(), seq_lens.cumsum(dim=0).tolist()
    check_values("seqLens", lengths, 1, num_rows)
    check_range("the sum of seqLens", sum(lengths), 0, num_rows)
    return [slice(end - length, end) for length, end in zip(lengths, ends, strict=True)]


def _window_at(address: int, window_size: int, packed: Tensor) -> Tensor:
    return tensor_at(address, (window_size, *packed.shape[1:]), packed.dtype, packed.device)
