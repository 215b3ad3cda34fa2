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


def unwritten_states(sizes, drafts, dtype):
    shapes = RecurrentShape((0,), sizes).tensors(SLOTS, 1, drafts, dtype)
    return RecurrentCache(*(torch.full(shape, torch.nan, dtype=kind) for shape, kind in shapes))


def in_passes(kernels, place, net, text, dtype, passes, drafts=3):
    """Each pass is (slot, first position, rows, how many of them are right, the sequence's length, its mark). Slot 2
    starts from the snapshot. Returns the last output for each slot and position."""
    stacks = place(unwritten_states(net.sizes, drafts, dtype))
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


# The CUDA kernels scan 32 rows at a time, and have a kernel of their own for runs of up to 8.
LONG_PASSES = [
    (1, 0, 1, 1, 110, 0),
    (1, 1, 7, 7, 110, 0),
    (1, 8, 33, 33, 110, 0),
    (1, 41, 69, 69, 110, 80),
    (1, 110, 9, 9, 111, 0),
    (1, 119, 8, 8, 120, 0),
    (1, 127, 9, 3, 128, 0),
    (1, 130, 5, 5, 131, 0),
    (1, 135, 40, 40, 175, 0),
    (2, 80, 3, 3, 175, 0),
    (2, 83, 64, 64, 175, 0),
]
WIDE_HEADS = pytest.mark.parametrize("heads", [(16, 16), (16, 32), (1, 4), (2, 6)], ids="{0[0]}x{0[1]}".format)


@pytest.mark.gpu
@WIDE_HEADS
def test_long_and_short_runs_give_the_same_bits(dtype, heads):
    net = random_net(DeltaSizes(*heads, 128, 128, 4))
    text, layout = random_rows(175, net.sizes, dtype), layout_of([(0, 0, 175)], 2)
    whole = gpu.delta_net(*moved((text, net, layout)), None).cpu()
    for row, expected in zip(whole, cpu.delta_net(text, net, layout, None), strict=True):
        assert_close(row, expected, dtype)
    uncut = in_passes(gpu, moved, net, text, dtype, [(0, 0, 175, 175, 175, 0)], drafts=8)
    assert_close(torch.stack(list(uncut.values())), whole, dtype)
    for (slot, position), output in in_passes(gpu, moved, net, text, dtype, LONG_PASSES, drafts=8).items():
        assert torch.equal(output, uncut[0, position]), (slot, position)


@pytest.mark.gpu
@WIDE_HEADS
@pytest.mark.parametrize("are_rates_apart", [False, True])
def test_sequences_that_share_passes_give_their_own_bits(dtype, heads, are_rates_apart):
    net = random_net(DeltaSizes(*heads, 128, 128, 4))
    texts = [random_rows(64, net.sizes, dtype) for _ in range(SLOTS)]
    cache = RecurrentCache(*(stack[0] for stack in moved(unwritten_states(net.sizes, 3, dtype))))

    def one_pass(runs, held, lengths):
        recurrence = Recurrence(*map(ints, (held, lengths, [0] * SLOTS, [0] * SLOTS)))
        layout = layout_of(runs, 2)._replace(recurrence=recurrence)
        rows, rates = torch.cat([texts[slot][first : first + count] for slot, first, count in runs]), None
        if are_rates_apart:
            rows, rates = (part.contiguous() for part in rows.tensor_split([-2 * heads[1]], dim=1))
        return gpu.delta_net(*moved((rows, net, layout)), cache, moved(rates))

    held, firsts = [0] * SLOTS, [0] * SLOTS
    alone = [one_pass([(slot, 0, 64)], held, [64] * SLOTS) for slot in range(SLOTS)]
    assert_close(alone[0], cpu.delta_net(texts[0], net, layout_of([(0, 0, 64)], 2), None), dtype)
    for counts in ([3, 1, 4, 2], [1, 37, 4, 2], [4, 4, 1, 3], [35, 1, 1, 9], [1, 1, 1, 1], [2, 3, 4, 4], [4] * 4):
        runs = list(zip(range(SLOTS), firsts, counts, strict=True))
        # A short run is a token and its drafts, which all pass.
        lengths = [first + (1 if count <= 4 else count) for _, first, count in runs]
        expected = torch.cat([alone[slot][first : first + count] for slot, first, count in runs])
        assert torch.equal(one_pass(runs, held, lengths), expected), counts
        held, firsts = [length - 1 for length in lengths], [first + count for _, first, count in runs]


def test_an_output_gate(dtype):
    rows, gates = torch.randn(2, 5, 300).to(dtype)
    assert_close(gpu.gate(*moved((rows, gates))), cpu.gate(rows, gates), dtype)
