"""Bias, penalties, bans and guides. A program whose request has none of them returns at once."""

import torch
import triton
import triton.language as tl

from draftline.kernels import controls as names
from draftline.kernels.controls import Controls, Masks
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import History, Nodes

BIASED = tl.constexpr(names.BIASED)
PENALISED = tl.constexpr(names.PENALISED)
SCORED = tl.constexpr(names.SCORED)
GUIDED = tl.constexpr(names.GUIDED)
ANY_TOKEN = tl.constexpr(names.ANY_TOKEN)


@triton.jit(do_not_specialize=["padding_slot"])
def _await_masks(
    lengths: tl.tensor, batch: tl.tensor, slots: tl.tensor, is_decoding: tl.tensor, flags: tl.tensor,
    guides: tl.tensor, stamps: tl.tensor, patience: tl.tensor, padding_slot: tl.tensor, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0)
    wait_for_inputs(OVERLAP)
    slot = tl.load(slots + entry)
    if (tl.load(flags + slot) & GUIDED) * tl.load(is_decoding + entry) != 0:
        wanted = tl.load(guides + slot).to(tl.int64) << 32 | tl.load(lengths + slot).to(tl.int64)
        found, polls = tl.load(stamps + slot, volatile=True), tl.load(patience)
        while (found != wanted) & (polls > 0):
            found, polls = tl.load(stamps + slot, volatile=True), polls - 1
        tl.store(batch + entry, tl.where(found == wanted, slot, padding_slot))


def await_masks(
    lengths: torch.Tensor,
    batch: torch.Tensor,
    slots: torch.Tensor,
    is_decoding: torch.Tensor,
    controls: Controls,
    masks: Masks,
) -> None:
    _await_masks[(len(slots),)](
        lengths, batch, slots, is_decoding, controls.flags, controls.guide, masks.stamps, masks.patience,
        len(masks.stamps), num_warps=1, **launch_options(batch.device),
    )  # fmt: skip


@triton.jit
def _token_before(text: tl.tensor, root: tl.tensor, path: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The token at a step of a node's path. Steps below 0 go back through the text."""
    position = root + tl.load(path + tl.maximum(step, 0)) + tl.minimum(step, 0)
    return tl.load(text + position, position >= 0, -1)


@triton.jit(do_not_specialize=["capacity", "per_slot", "width", "steps", "mask_count"])
def _adjust_logits(
    logits: tl.tensor, raw: tl.tensor, tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, batch: tl.tensor,
    is_decoding: tl.tensor, depths: tl.tensor, ancestors: tl.tensor, per_slot: tl.tensor, width: tl.tensor,
    steps: tl.tensor, flags: tl.tensor, repetitions: tl.tensor, presences: tl.tensor, frequencies: tl.tensor,
    bias: tl.tensor, counts: tl.tensor, masks: tl.tensor, mask_count: tl.tensor, V: tl.constexpr,
    WORDS: tl.constexpr, BLOCK_WORDS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    entry, node = row // width, row % width
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + entry).to(tl.int64)
    own = tl.load(flags + slot)
    if own != 0:
        words, bits = tl.program_id(1) * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS), tl.arange(0, 32)[None, :]
        columns = words[:, None] * 32 + bits
        cells, inside = row.to(tl.int64) * V + columns, columns < V
        scores = tl.load(logits + cells, inside, 0.0)
        if (own & SCORED) != 0:
            tl.store(raw + cells, scores, inside)
        if (own & BIASED) != 0:
            scores += tl.load(bias + slot * V + columns, inside, 0.0)
        if (own & PENALISED) != 0:
            seen, root = tl.load(counts + slot * V + columns, inside, 0), tl.load(lengths + slot) - 1
            line = slot * per_slot + node
            for step in range(tl.load(depths + line)):
                draft = _token_before(tokens + slot * capacity, root, ancestors + line * steps, step + 1)
                seen += (columns == draft).to(tl.int32)
            repetition = tl.load(repetitions + slot) + tl.zeros_like(scores)
            repeated = tl.where(scores < 0, scores * repetition, tl.div_rn(scores, repetition))
            repeated = repeated - tl.load(presences + slot) - tl.load(frequencies + slot) * seen.to(tl.float32)
            scores = tl.where(seen > 0, repeated, scores)
        if (own & GUIDED) != 0:
            mask = slot * mask_count + tl.where(tl.load(is_decoding + entry) != 0, node, mask_count - 1)
            allowed = tl.load(masks + mask * WORDS + words, words < WORDS, 0, volatile=True)
            scores = tl.where((allowed[:, None] >> bits & 1) != 0, scores, float("-inf"))
        tl.store(logits + cells, scores, inside)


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
    count, width, vocab = logits.shape
    _, mask_count, words = masks.bits.shape
    block_words = min(triton.next_power_of_2(words), 256)
    _adjust_logits[(count * width, triton.cdiv(words, block_words))](
        logits, raw, history.tokens, history.tokens.shape[1], history.lengths, batch, is_decoding, *nodes,
        width, nodes.ancestors.shape[1], *controls[:4], controls.bias, controls.counts, masks.bits, mask_count,
        vocab, words, block_words, num_warps=8, **launch_options(logits.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity", "per_slot", "width", "steps"])
def _ban_tokens(
    logits: tl.tensor, tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, batch: tl.tensor,
    depths: tl.tensor, ancestors: tl.tensor, per_slot: tl.tensor, width: tl.tensor, steps: tl.tensor,
    ban_counts: tl.tensor, ban_widths: tl.tensor, ban_addresses: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + row // width)
    node = slot * per_slot + row % width
    count = tl.load(ban_counts + slot)
    for start in range(0, count, BLOCK):
        ban_width, depth, length = tl.load(ban_widths + slot), tl.load(depths + node), tl.load(lengths + slot)
        numbers = start + tl.arange(0, BLOCK)
        bans = tl.load(ban_addresses + slot).to(tl.pointer_type(tl.int32)) + numbers * ban_width
        applies = length + depth < tl.load(bans, numbers < count, 0)
        back = tl.zeros((), tl.int32)
        wanted = tl.load(bans + 2, applies & (ban_width > 2), ANY_TOKEN)
        while tl.max(wanted, 0) != ANY_TOKEN:
            token = _token_before(tokens + slot * capacity, length - 1, ancestors + node * steps, depth - back)
            applies &= (wanted == token) | (wanted == ANY_TOKEN)
            back += 1
            wanted = tl.load(bans + 2 + back, applies & (ban_width > 2 + back), ANY_TOKEN)
        tl.store(logits + row.to(tl.int64) * V + tl.load(bans + 1, applies, 0), float("-inf"), applies)


def ban_tokens(logits: torch.Tensor, history: History, batch: torch.Tensor, nodes: Nodes, controls: Controls) -> None:
    count, width, vocab = logits.shape
    _ban_tokens[(count * width,)](
        logits, history.tokens, history.tokens.shape[1], history.lengths, batch, *nodes, width,
        nodes.ancestors.shape[1], controls.ban_count, controls.ban_width, controls.ban_addresses, vocab, 256,
        **launch_options(logits.device),
    )  # fmt: skip


@triton.jit
def _count_tokens(
    batch: tl.tensor, report: tl.tensor, flags: tl.tensor, counts: tl.tensor, V: tl.constexpr, STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, places = report + tl.program_id(0) * STRIDE, tl.arange(0, 128)
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + tl.program_id(0)).to(tl.int64)
    if (tl.load(flags + slot) & PENALISED) != 0:
        is_new = places < tl.load(row)
        tl.atomic_add(counts + slot * V + tl.load(row + 2 + places, is_new, 0), 1, is_new, sem="relaxed")


def count_tokens(batch: torch.Tensor, report: torch.Tensor, controls: Controls) -> None:
    _count_tokens[(len(batch),)](
        batch, report, controls.flags, controls.counts, controls.counts.shape[1], report.shape[1],
        num_warps=1, **launch_options(batch.device),
    )  # fmt: skip
