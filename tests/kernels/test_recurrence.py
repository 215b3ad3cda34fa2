import pytest
import torch

from draftline.kernels.records import DeltaNet, DeltaSizes, Recurrence, RecurrentCache
from draftline.models.cache import RecurrentShape
from tests.support.kernel_inputs import assert_close, cpu, gpu, ints, layout_of, moved, random_norm

SLOTS = 4


def random_net(sizes):
    heads = sizes.value_heads
    decay = torch.linspace(-6, 1, heads).exp(), torch.linspace(-9, 3, heads)
    return DeltaNet(sizes, torch.randn(sizes.taps, sizes.channels) / 2, *decay, random_norm(sizes.value_size))


def random_rows(count, sizes, dtype):
    return torch.randn(count, sizes.channels + sizes.values + 2 * sizes.value_heads).to(dtype)


def in_passes(kernels, place, net, text, dtype, passes):
    """Each pass is (slot, first position, rows, how many of them are right, the sequence's length, its mark). Slot 2
    starts from the snapshot. Returns the last output for each slot and position."""
    shapes = RecurrentShape((0,), net.sizes).tensors(SLOTS, 1, 3, dtype)
    stacks = place(RecurrentCache(*(torch.full(shape, torch.nan, dtype=kind) for shape, kind in shapes)))
    held, outputs = [0] * SLOTS, {}
    for slot, first, count, right, length, mark in passes:
        rows = torch.cat([text[first : first + right], random_rows(count - right + 2, net.sizes, dtype)])
        layout = layout_of([(slot, first, count), (3, -50, 2)], 2)
        if slot == 2 and not held[slot]:
            held[slot] = first
            kernels.restore_states(list(stacks[:2]), *place((layout, ints([0, 0, SLOTS, 0]))))
        fields = (held, [length] * SLOTS, [mark] * SLOTS, [SLOTS] * SLOTS)
        layout = layout._replace(recurrence=Recurrence(*map(ints, fields)))
        out = kernels.delta_net(*place((rows, net, layout)), RecurrentCache(*(stack[0] for stack in stacks))).cpu()
        assert not out[count:].any()
        outputs |= {(slot, first + row): out[row] for row in range(right)}
        held[slot] = min(first + count, length - 1)
    return outputs


PASSES = [
    (1, 0, 2, 2, 12, 0),
    (1, 2, 10, 10, 12, 0),
    (1, 11, 4, 2, 12, 14),  # Its prompt's last row again, as when a guide's masks come late.
    (1, 13, 4, 4, 14, 14),
    (1, 17, 4, 1, 18, 14),
    (1, 18, 1, 1, 19, 14),
    (2, 14, 1, 1, 19, 0),
    (2, 15, 4, 4, 19, 0),
]


@pytest.mark.parametrize(
    "sizes",
    [DeltaSizes(1, 2, 12, 20, 4), pytest.param(DeltaSizes(16, 48, 128, 128, 4), marks=pytest.mark.gpu)],
    ids=str,
)
def test_any_cuts_and_rejected_rows_give_the_whole_sequences_outputs(dtype, sizes):
    net, text = random_net(sizes), random_rows(19, sizes, dtype)
    whole = cpu.delta_net(text, net, layout_of([(0, 0, 19)], 2), None)
    assert_close(gpu.delta_net(*moved((text, net, layout_of([(0, 0, 19)], 2))), None), whole, dtype)

    for kernels, place in ((cpu, lambda value: value), (gpu, moved)):
        uncut = in_passes(kernels, place, net, text, dtype, [(0, 0, 19, 19, 19, 0)])
        assert_close(torch.stack(list(uncut.values())), whole, dtype)
        for (slot, position), output in in_passes(kernels, place, net, text, dtype, PASSES).items():
            assert_close(output, whole[position], dtype)
            assert kernels is cpu or torch.equal(output, uncut[0, position]), (slot, position)


def test_an_output_gate(dtype):
    rows, gates = torch.randn(2, 5, 300).to(dtype)
    assert_close(gpu.gate(*moved((rows, gates))), cpu.gate(rows, gates), dtype)
