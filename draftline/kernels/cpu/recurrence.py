"""Gated DeltaNet, one row after another."""

from itertools import pairwise

import torch
from torch.nn import functional

from draftline.kernels.records import DeltaNet, Layout, Recurrence, RecurrentCache


def delta_net(
    projected: torch.Tensor,
    net: DeltaNet,
    layout: Layout,
    cache: RecurrentCache | None,
    raw_rates: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes [N, inputs + gates + 2 * heads], and gives the normed, gated outputs. Padding gets zeros.

    Without a cache, every run is a whole sequence. The last 2 * heads may come apart, as `raw_rates`.
    """
    sizes = net.sizes
    if raw_rates is not None:
        projected = torch.cat([projected, raw_rates], dim=1)
    out = projected.new_zeros(len(projected), sizes.values)
    for first, end in pairwise(layout.runs.starts):
        slot, position = int(layout.rows.slots[first]), int(layout.rows.positions[first])
        if position < 0:
            continue
        inputs, gates, rates = projected[first:end].split([sizes.channels, sizes.values, 2 * sizes.value_heads], dim=1)
        before = inputs.new_zeros(sizes.taps - 1, sizes.channels)
        if cache:
            known = torch.arange(max(position - len(before), 0), position)
            before[len(before) - len(known) :] = cache.inputs[slot, known % cache.ring]
        inputs = torch.cat([before, inputs])
        mixed, rates = _convolve(inputs, net), _rates(rates, net)
        if cache:
            assert layout.recurrence
            outputs = _resume(inputs, mixed, rates, net, cache, layout.recurrence, slot, position)
        else:
            state = torch.zeros(sizes.value_heads, sizes.key_size, sizes.value_size)
            outputs = torch.stack([_step(state, *row, net) for row in zip(mixed, rates, strict=True)])
        normed = functional.rms_norm(outputs, net.norm.gain.shape, *net.norm).flatten(1)
        out[first:end] = normed * functional.silu(gates.float())
    return out


def restore_states(stores: list[torch.Tensor], layout: Layout, sources: torch.Tensor) -> None:
    """Copies row `sources[slot]` of each [layers, rows, ...] tensor to each run's slot, if it is not 0."""
    for slot in layout.rows.slots[layout.rows.positions >= 0].unique().tolist():
        if source := int(sources[slot]):
            for store in stores:
                store[:, slot] = store[:, source]


def _convolve(inputs: torch.Tensor, net: DeltaNet) -> torch.Tensor:
    sizes = net.sizes
    mixed = functional.silu((inputs.float().unfold(0, sizes.taps, 1) * net.taps.T).sum(2))
    heads = mixed[:, : sizes.channels - sizes.values].unflatten(1, (2, sizes.key_heads, sizes.key_size))
    heads *= (heads.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    return mixed.to(inputs.dtype)


def _rates(raw: torch.Tensor, net: DeltaNet) -> torch.Tensor:
    """How much each head writes, then how much of its state it keeps."""
    writing, forgetting = raw.float().chunk(2, dim=1)
    return torch.cat([writing.sigmoid(), (-net.decay * functional.softplus(forgetting + net.decay_bias)).exp()], dim=1)


def _step(state: torch.Tensor, mixed: torch.Tensor, rates: torch.Tensor, net: DeltaNet) -> torch.Tensor:
    sizes, row = net.sizes, mixed.float()
    heads = row[: -sizes.values].view(2, sizes.key_heads, 1, sizes.key_size)
    query, key = heads.repeat_interleave(sizes.value_heads // sizes.key_heads, dim=1)
    written, kept = rates.view(2, -1, 1, 1)
    state *= kept
    state.baddbmm_(key.mT, written * (row[-sizes.values :].view(sizes.value_heads, 1, -1) - key @ state))
    return (query @ state)[:, 0] * sizes.key_size**-0.5


def _resume(
    inputs: torch.Tensor, mixed: torch.Tensor, rates: torch.Tensor, net: DeltaNet, cache: RecurrentCache,
    recurrence: Recurrence, slot: int, position: int,
) -> torch.Tensor:  # fmt: skip
    """`inputs` begin with those before the run that the convolution reads."""
    held, length, mark, snapshot = (int(field[slot]) for field in recurrence)
    end, before, outputs = position + len(mixed), len(inputs) - len(mixed), []
    state = cache.states[slot].clone() if held else torch.zeros_like(cache.states[slot])
    for at in range(held, end):
        if at < position:
            _step(state, cache.mixed[slot, at % cache.ring], cache.rates[slot, at % cache.ring], net)
        else:
            outputs.append(_step(state, mixed[at - position], rates[at - position], net))
        if at + 1 == min(end, length - 1):
            cache.states[slot] = state
        if at + 1 == mark < length:
            cache.states[snapshot] = state
    latest = torch.arange(max(position, end - cache.ring), end)
    for store, rows in ((cache.inputs, inputs[before:]), (cache.mixed, mixed), (cache.rates, rates)):
        store[slot, latest % cache.ring] = rows[latest - position]
    if position < mark <= end:
        cache.inputs[snapshot, torch.arange(mark - before, mark) % cache.ring] = inputs[mark - position :][:before]
    return torch.stack(outputs)
