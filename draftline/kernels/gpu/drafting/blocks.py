"""What DSpark and DFlash 2 add to a block drafter."""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.gpu.logits.sampling import gumbel
from draftline.kernels.records import Codebooks, History, SamplingState

_CHANNELS_AT_ONCE = 512
_LOGITS_AT_ONCE = 1024


@triton.jit(do_not_specialize=["block"], do_not_specialize_on_alignment=["dynamic"])
def _convolve(
    rows: tl.tensor, base: tl.tensor, dynamic: tl.tensor, dynamic_stride: tl.tensor, block: tl.tensor,
    residual: tl.tensor, out: tl.tensor, TAPS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = row * WIDTH + columns, columns < WIDTH
    own = dynamic + row * dynamic_stride + columns // (WIDTH // GROUPS)
    wait_for_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    if residual is not None:
        total = tl.load(residual + cells, inside, 0.0)
    for tap in tl.static_range(TAPS):
        weight = tl.load(base + tap * WIDTH + columns, inside, 0.0) + tl.load(own + tap * GROUPS, inside, 0.0)
        total += weight * tl.load(rows + cells - tap * WIDTH, inside & (row % block >= tap), 0.0)
    tl.store(out + cells, total, inside)


def convolve(
    rows: torch.Tensor, base: torch.Tensor, dynamic: torch.Tensor, block: int, residual: torch.Tensor | None = None
) -> torch.Tensor:
    (count, width), out = rows.shape, torch.empty_like(rows)
    _convolve[(count, triton.cdiv(width, _CHANNELS_AT_ONCE))](
        rows, base, dynamic, dynamic.stride(0), block, residual, out, *dynamic.shape[1:], width, _CHANNELS_AT_ONCE,
        **launch_options(rows.device),
    )  # fmt: skip
    return out


@triton.jit
def _id_of_best(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Among NaNs the threads may each find another place, so a sum of what they pick could be no id."""
    return tl.max(tl.where(tl.arange(0, ids.shape[0]) == tl.argmax(scores, 0), ids, 0))


@triton.jit(do_not_specialize=["capacity", "steps"], do_not_specialize_on_alignment=["batch"])
def _walk_candidates(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, draft_limit: tl.tensor, temperatures: tl.tensor,
    noise_keys: tl.tensor, batch: tl.tensor, logits: tl.tensor, candidates: tl.tensor, hidden: tl.tensor,
    predecessors: tl.tensor, successors: tl.tensor, steps: tl.tensor, K: tl.constexpr, RANK: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_RANK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    entry, places, features = tl.program_id(0), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_RANK)
    is_candidate, is_feature = places < K, features < RANK
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + entry)
    length, temperature, key = tl.load(lengths + slot), tl.load(temperatures + slot), tl.load(noise_keys + slot)
    previous = tl.maximum(tl.load(tokens + slot * capacity + length - 1, length > 0, 0), 0).to(tl.int64)
    for step in range(tl.minimum(steps, tl.load(draft_limit + slot))):
        row = step * tl.num_programs(0) + entry
        ids = tl.load(candidates + row * K + places, is_candidate, 0)
        query = tl.load(predecessors + previous * RANK + features, is_feature, 0.0).to(tl.float32)
        query *= tl.load(hidden + row * RANK + features, is_feature, 0.0).to(tl.float32)
        following = tl.load(successors + ids[:, None] * RANK + features[None, :], is_feature[None, :], 0.0)
        scores = tl.load(logits + row * K + places, is_candidate, float("-inf"))
        scores += tl.sum(following.to(tl.float32) * query[None, :], 1)
        if temperature > 0:
            scores = (scores - tl.max(scores)) / temperature + gumbel(key, length + step, ids)
        previous = _id_of_best(scores, ids)
        tl.store(tokens + slot * capacity + length + step, previous.to(tl.int32))


def walk_candidates(
    history: History,
    sampling: SamplingState,
    batch: torch.Tensor,
    logits: torch.Tensor,
    candidates: torch.Tensor,
    hidden: torch.Tensor,
    codebooks: Codebooks,
) -> None:
    sizes = logits.shape[1], hidden.shape[1]
    _walk_candidates[(len(batch),)](
        history.tokens, history.tokens.shape[1], history.lengths, history.draft_limit, sampling.temperature,
        sampling.noise_key, batch, logits, candidates, hidden, *codebooks, len(logits) // len(batch), *sizes,
        *map(triton.next_power_of_2, sizes), **launch_options(batch.device),
    )  # fmt: skip


@triton.jit
def _best_of_tiles(
    logits: tl.tensor, scores: tl.tensor, columns: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0), tl.program_id(1) * BLOCK
    own, place = start + tl.arange(0, BLOCK), row * tl.num_programs(1) + tl.program_id(1)
    wait_for_inputs(OVERLAP)
    score, best = tl.max(tl.load(logits + row.to(tl.int64) * V + own, own < V, float("-inf")), 0, return_indices=True)
    tl.store(scores + place, score)
    tl.store(columns + place, tl.minimum(start + best, V - 1))  # A sequence that does not draft may have NaNs.


@triton.jit(do_not_specialize=["capacity", "step"], do_not_specialize_on_alignment=["batch"])
def _pick_and_look_up(
    tokens: tl.tensor, capacity: tl.tensor, lengths: tl.tensor, draft_limit: tl.tensor, batch: tl.tensor,
    scores: tl.tensor, columns: tl.tensor, token_ids: tl.tensor, step: tl.tensor, table: tl.tensor, out: tl.tensor,
    TILES: tl.constexpr, WIDTH: tl.constexpr, BLOCK_TILES: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, tiles, features = tl.program_id(0), tl.arange(0, BLOCK_TILES), tl.arange(0, BLOCK_WIDTH)
    wait_for_inputs(OVERLAP)
    slot, offered = tl.load(batch + row), tl.load(columns + row * TILES + tiles, tiles < TILES, 0)
    best = _id_of_best(tl.load(scores + row * TILES + tiles, tiles < TILES, float("-inf")), offered)
    if token_ids is not None:
        best = tl.load(token_ids + best)
    found = tl.load(table + best.to(tl.int64) * WIDTH + features, features < WIDTH)
    tl.store(out + row * WIDTH + features, found, features < WIDTH)
    tl.store(tokens + slot * capacity + tl.load(lengths + slot) + step, best, step < tl.load(draft_limit + slot))


def pick_and_look_up(
    history: History,
    batch: torch.Tensor,
    logits: torch.Tensor,
    token_ids: torch.Tensor | None,
    step: int,
    table: torch.Tensor,
) -> torch.Tensor:
    """Many blocks share a row, since one takes 14 µs over 128k logits. And unlike a `lookup` this is no barrier, so
    the next product loads its weights meanwhile."""
    (count, vocab), width, options = logits.shape, table.shape[1], launch_options(batch.device)
    tiles = triton.cdiv(vocab, _LOGITS_AT_ONCE)
    scores, columns, out = logits.new_empty(count, tiles), batch.new_empty(count, tiles), table.new_empty(count, width)
    _best_of_tiles[(count, tiles)](logits, scores, columns, vocab, _LOGITS_AT_ONCE, **options)
    _pick_and_look_up[(count,)](
        history.tokens, history.tokens.shape[1], history.lengths, history.draft_limit, batch, scores, columns,
        token_ids, step, table, out, tiles, width, *map(triton.next_power_of_2, (tiles, width)), num_warps=1, **options,
    )  # fmt: skip
    return out
