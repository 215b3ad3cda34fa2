"""Log-probabilities of the tokens just committed, and of the likeliest ones. A token has one program."""

import torch
import triton
import triton.language as tl

from draftline.kernels import controls as names
from draftline.kernels.controls import Controls
from draftline.kernels.gpu.launch import launch_options, wait_for_inputs

SCORED = tl.constexpr(names.SCORED)
MAX_TOP = tl.constexpr(names.MAX_TOP_LOG_PROBS)
LAST_ID = tl.constexpr(2**31 - 1)
NO_KEY = tl.constexpr(-(2**63) + 1)


@triton.jit
def _keys(row: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The larger key has the larger logit or, in a tie, the lower id."""
    bits = (tl.load(row + columns, columns < V, 0.0) + 0.0).to(tl.int32, bitcast=True)  # -0 ties with +0.
    ordered = tl.where(bits < 0, bits ^ LAST_ID, bits).to(tl.int64)
    return tl.where(columns < V, ordered << 32 | (columns ^ LAST_ID).to(tl.int64), NO_KEY)


@triton.jit
def _id_of(key: tl.tensor) -> tl.tensor:
    return (key & LAST_ID).to(tl.int32) ^ LAST_ID


@triton.jit(do_not_specialize=["width"])
def _score_tokens(
    raw: tl.tensor, batch: tl.tensor, report: tl.tensor, paths: tl.tensor, flags: tl.tensor, top_counts: tl.tensor,
    scores: tl.tensor, width: tl.tensor, V: tl.constexpr, MAX_WIDTH: tl.constexpr, LANES: tl.constexpr,
    PER_LANE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    entry, place, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    reported = report + entry * (2 * MAX_WIDTH + 1)
    wait_for_inputs(OVERLAP)
    slot = tl.load(batch + entry)
    if ((tl.load(flags + slot) & SCORED) != 0) & (place < tl.load(reported)):
        node = place if paths is None else tl.load(paths + entry * MAX_WIDTH + place)
        row, out = (
            raw + (entry * width + node).to(tl.int64) * V,
            scores + (entry * MAX_WIDTH + place) * (1 + 2 * MAX_TOP),
        )
        best = tl.full((LANES,), NO_KEY, tl.int64)
        for start in range(0, V, LANES):
            best = tl.maximum(best, _keys(row, start + lanes, V))
        peak, mass = tl.load(row + _id_of(tl.max(best, 0))), tl.zeros((LANES,), tl.float32)
        for start in range(0, V, LANES):
            mass += tl.exp(tl.load(row + start + lanes, start + lanes < V, float("-inf")) - peak)
        log_mass = tl.log(tl.sum(mass, 0))
        tl.store(out, tl.load(row + tl.load(reported + 2 + place)) - peak - log_mass)
        # Each lane keeps its best token. Only the lane that gave the last one is read again.
        for rank in range(tl.load(top_counts + slot)):
            key = tl.max(best, 0)
            token = _id_of(key)
            tl.store(out + 1 + rank, tl.load(row + token) - peak - log_mass)
            tl.store(out + 1 + MAX_TOP + rank, token.to(tl.float32))
            others = _keys(row, token % LANES + LANES * tl.arange(0, PER_LANE), V)
            best = tl.where(best == key, tl.max(tl.where(others < key, others, NO_KEY), 0), best)


def score_tokens(
    raw: torch.Tensor,
    batch: torch.Tensor,
    report: torch.Tensor,
    paths: torch.Tensor | None,
    controls: Controls,
    scores: torch.Tensor,
) -> None:
    count, width, vocab = raw.shape
    lanes = min(triton.next_power_of_2(vocab) // 2, 8192)
    _score_tokens[(count, width)](
        raw, batch, report, paths, controls.flags, controls.top_count, scores, width, vocab, scores.shape[1],
        lanes, triton.next_power_of_2(triton.cdiv(vocab, lanes)), num_warps=16, **launch_options(raw.device),
    )  # fmt: skip
