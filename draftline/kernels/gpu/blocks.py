"""What DFlash 2 adds to a block drafter."""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.gpu.rows import narrow
from draftline.kernels.gpu.sampling import gumbel
from draftline.kernels.records import Codebooks, History, SamplingState

_CHANNELS_AT_ONCE = 512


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
    tl.store(out + cells, narrow(total, out.dtype.element_ty), inside)


def convolve(
    rows: torch.Tensor, base: torch.Tensor, dynamic: torch.Tensor, block: int, residual: torch.Tensor | None = None
) -> torch.Tensor:
    (count, width), out = rows.shape, torch.empty_like(rows)
    _convolve[(count, triton.cdiv(width, _CHANNELS_AT_ONCE))](
        rows, base, dynamic, dynamic.stride(0), block, residual, out, *dynamic.shape[1:], width, _CHANNELS_AT_ONCE,
        **launch_options(rows.device),
    )  # fmt: skip
    return out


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
        previous = tl.sum(tl.where(places == tl.argmax(scores, 0), ids, 0))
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
