"""Three kernels in OpenAI Triton, for any GPU, dtype and head size: convolve, scan, and norm."""

import torch
import triton
import triton.language as tl

from draftline.kernels.gpu.launch import launch_options, wait_for_inputs
from draftline.kernels.records import DeltaNet, Layout, RecurrentCache

_SCAN = 16, 1, 3
"""A program's value features, its warps, and how many rows it loads ahead. They fix the order of the sums."""
_LOOSE = ["count", "slots", "positions", "starts"]
"""A variant of a kernel for each alignment could sum in another order."""


def launch(
    projected: torch.Tensor, net: DeltaNet, layout: Layout, cache: RecurrentCache | None,
    raw_rates: torch.Tensor | None, out: torch.Tensor,
) -> None:  # fmt: skip
    sizes, (count, width), (slots, positions, *_) = net.sizes, projected.shape, layout.rows
    options = launch_options(projected.device)
    states, past_inputs, past_mixed, past_rates = cache or (None,) * 4
    held, lengths, marks, snapshots = layout.recurrence if cache and layout.recurrence else (None,) * 4
    shape = (*sizes[:4], width, cache.ring if cache else 1)
    block_k, block_v = map(triton.next_power_of_2, (sizes.key_size, sizes.value_size))
    starts = layout.runs.whole_starts()
    mixed = projected.new_empty(count, sizes.channels)
    rates, outputs = (mixed.new_empty(count, n, dtype=torch.float32) for n in (2 * sizes.value_heads, sizes.values))
    _convolve[(count, 2 * sizes.key_heads + sizes.value_heads)](
        projected, net.taps, net.decay, net.decay_bias, slots, positions, marks, snapshots, past_inputs, mixed, rates,
        raw_rates, *shape, sizes.taps, max(block_k, block_v), num_warps=1, **options,
    )  # fmt: skip
    features, warps, stages = _SCAN
    _scan[(triton.cdiv(sizes.value_size, features), sizes.value_heads, len(starts) - 1)](
        mixed, rates, starts, slots, positions, held, lengths, marks, snapshots, states, past_mixed, past_rates,
        outputs, *shape, block_k, min(features, block_v), stages,
        num_warps=warps, **options | {"enable_fp_fusion": True},
    )  # fmt: skip
    _norm_and_remember[(count, sizes.value_heads)](
        outputs, projected, mixed, rates, *net.norm, count, slots, positions, past_inputs, past_mixed, past_rates, out,
        *shape, block_v, triton.next_power_of_2(-(-sizes.channels // sizes.value_heads)),
        num_warps=1, **options,
    )  # fmt: skip


@triton.jit(do_not_specialize=_LOOSE[1:3])
def _convolve(
    projected: tl.tensor, taps: tl.tensor, decay: tl.tensor, decay_bias: tl.tensor, slots: tl.tensor,
    positions: tl.tensor, marks: tl.tensor, snapshots: tl.tensor, past: tl.tensor, mixed: tl.tensor, rates: tl.tensor,
    raw_rates: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    WIDTH: tl.constexpr, RING: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one head of a row's queries, keys or values."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    row, part, features = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    head = part - 2 * KEY_HEADS
    channels = tl.where(head < 0, part * DK, 2 * KEY_HEADS * DK + head * DV) + features
    inside = features < tl.where(head < 0, DK, DV)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    if past is not None:
        is_marked, snapshot = position + 1 == tl.load(marks + slot), tl.load(snapshots + slot).to(tl.int64)
    steepness, pace_bias = tl.load(decay + head, head >= 0, 0.0), tl.load(decay_bias + head, head >= 0, 0.0)
    nothing = ()  # type: tuple[tl.tensor, ...]
    weights, are_here, remembered, window = nothing, nothing, nothing, nothing
    for back in tl.static_range(TAPS):  # The pass before wrote the ring, so it may be read early.
        weights += (tl.load(taps + (TAPS - 1 - back) * CHANNELS + channels, inside, 0.0),)
        are_here += ((row >= back) & (tl.load(slots + row - back, row >= back, -1) == slot),)
        if past is not None:
            cells = past + (slot * RING + (position - back) % RING) * CHANNELS + channels
            remembered += (tl.load(cells, inside & (position >= back) & ~are_here[back], 0.0),)
    wait_for_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    for back in tl.static_range(TAPS):
        inputs = tl.load(projected + (row - back) * WIDTH + channels, inside & (position >= back) & are_here[back], 0.0)
        if past is not None:
            inputs = tl.where(are_here[back], inputs, remembered[back])
        window += (inputs,)
        total += inputs.to(tl.float32) * weights[back]
    if past is not None:
        for back in tl.static_range(TAPS):
            cells = past + (snapshot * RING + (position - back) % RING) * CHANNELS + channels
            tl.store(cells, window[back], inside & (position >= back) & is_marked)
    total *= tl.sigmoid(total)
    if head < 0:
        total *= tl.rsqrt(tl.sum(total * total) + 1e-6)
    else:
        if raw_rates is None:
            raw = projected + row * WIDTH + CHANNELS + HEADS * DV + head
        else:
            raw = raw_rates + row * 2 * HEADS + head
        pace = tl.load(raw + HEADS).to(tl.float32) + pace_bias
        grown = tl.exp(tl.minimum(pace, 20.0))
        # Softplus. For a small one, adding 1 would round most of it away.
        softened = tl.where(grown < 0.01, grown * (1 - grown * (0.5 - grown / 3)), tl.log(1 + grown))
        pace = tl.where(pace > 20.0, pace, softened)
        tl.store(rates + row * 2 * HEADS + head, tl.sigmoid(tl.load(raw).to(tl.float32)))
        tl.store(rates + row * 2 * HEADS + HEADS + head, tl.exp(-steepness * pace))
    tl.store(mixed + row * CHANNELS + channels, total, inside)


@triton.jit(do_not_specialize=_LOOSE[1:])
def _scan(
    mixed: tl.tensor, rates: tl.tensor, starts: tl.tensor, slots: tl.tensor, positions: tl.tensor, held: tl.tensor,
    lengths: tl.tensor, marks: tl.tensor, snapshots: tl.tensor, states: tl.tensor, past_mixed: tl.tensor,
    past_rates: tl.tensor, outputs: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr,
    DV: tl.constexpr, WIDTH: tl.constexpr, RING: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some value features of one head for one run. Their state stays in registers."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, keys, values = tl.program_id(1), tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    first, count = tl.load(starts + tl.program_id(2)), tl.load(starts + tl.program_id(2) + 1)
    count -= first
    slot, position = tl.load(slots + first, count > 0, 0).to(tl.int64), tl.load(positions + first, count > 0, -1)
    end = tl.where(position >= 0, position + count, 0)
    cells, inside = head * DK * DV + keys[:, None] * DV + values[None, :], (keys < DK)[:, None] & (values < DV)[None, :]
    at, state = tl.zeros((), tl.int32), tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    settled, mark, snapshot = at, at, slot
    if states is not None:  # The pass before wrote these, so they may be read early.
        at = tl.load(held + slot, end > 0, 0)
        state = tl.load(states + slot * HEADS * DK * DV + cells, inside & (at > 0), 0.0)
        settled = tl.minimum(end, tl.load(lengths + slot) - 1)
        mark, snapshot = tl.load(marks + slot), tl.load(snapshots + slot).to(tl.int64)
        mark = tl.where(mark <= settled, mark, 0)
    wait_for_inputs(OVERLAP)
    key_start = head // (HEADS // KEY_HEADS) * DK
    while at < end:
        stop = tl.where(at < mark, mark, tl.where(at < settled, settled, end))
        for step in tl.range(at, stop, num_stages=STAGES):
            row = (first + step - position).to(tl.int64)
            own, own_rates = mixed + row * CHANNELS, rates + row * 2 * HEADS
            if states is not None:
                past = slot * RING + step % RING
                own = tl.where(step < position, past_mixed + past * CHANNELS, own)
                own_rates = tl.where(step < position, past_rates + past * 2 * HEADS, own_rates)
            query = tl.load(own + key_start + keys, keys < DK, 0.0).to(tl.float32)[:, None]
            key = tl.load(own + KEY_HEADS * DK + key_start + keys, keys < DK, 0.0).to(tl.float32)[:, None]
            value = tl.load(own + 2 * KEY_HEADS * DK + head * DV + values, values < DV, 0.0).to(tl.float32)
            state *= tl.load(own_rates + HEADS + head)
            state += key * (tl.load(own_rates + head) * (value - tl.sum(state * key, 0)))[None, :]
            answer = tl.sum(state * query, 0) * DK**-0.5
            tl.store(outputs + (row * HEADS + head) * DV + values, answer, (values < DV) & (step >= position))
        at = stop
        if states is not None:
            tl.store(states + snapshot * HEADS * DK * DV + cells, state, inside & (at == mark))
            tl.store(states + slot * HEADS * DK * DV + cells, state, inside & (at == settled))


@triton.jit(do_not_specialize=_LOOSE[:3])
def _norm_and_remember(
    outputs: tl.tensor, projected: tl.tensor, mixed: tl.tensor, rates: tl.tensor, gain: tl.tensor, eps: tl.tensor,
    count: tl.tensor, slots: tl.tensor, positions: tl.tensor, past_inputs: tl.tensor, past_mixed: tl.tensor,
    past_rates: tl.tensor, out: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr,
    DV: tl.constexpr, WIDTH: tl.constexpr, RING: tl.constexpr, BLOCK_V: tl.constexpr, SHARE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The rings are written last, since the two kernels before read what stood there."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    row, head, features = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_V)
    slot, position, gains = tl.load(slots + row), tl.load(positions + row), tl.load(gain + features, features < DV, 0.0)
    is_real = (features < DV) & (position >= 0)
    wait_for_inputs(OVERLAP)
    answer = tl.load(outputs + (row * HEADS + head) * DV + features, is_real, 0.0)
    gate = tl.load(projected + row * WIDTH + CHANNELS + head * DV + features, is_real, 0.0).to(tl.float32)
    answer *= tl.rsqrt(tl.sum(answer * answer) / DV + eps) * gains * gate * tl.sigmoid(gate)
    tl.store(out + (row * HEADS + head) * DV + features, answer, features < DV)
    if past_inputs is not None:
        channels, both = head * SHARE + tl.arange(0, SHARE), head + HEADS * tl.arange(0, 2)
        if (position >= 0) & (tl.load(slots + row + RING, row + RING < count, -1) != slot):
            own, kept = slot.to(tl.int64) * RING + position % RING, channels < CHANNELS
            tl.store(past_inputs + own * CHANNELS + channels, tl.load(projected + row * WIDTH + channels, kept), kept)
            tl.store(past_mixed + own * CHANNELS + channels, tl.load(mixed + row * CHANNELS + channels, kept), kept)
            tl.store(past_rates + own * 2 * HEADS + both, tl.load(rates + row * 2 * HEADS + both))
