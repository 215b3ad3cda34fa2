"""A block drafter's own kernels, and its use of the others, in Triton against the CPU's."""

import pytest
import torch

from draftline.kernels.records import AttentionInputs, Codebooks, History, SamplingState, Stream
from tests.support.kernel_inputs import (
    assert_close,
    cpu,
    gpu,
    ints,
    layout_of,
    moved,
    random_cache,
    random_linear,
    random_norm,
)

BATCH = ints([2, 3, 0, 1])


def history():
    """Slot 3 is padding, and slot 1 wants two drafts."""
    lengths = ints([5, 9, 1, -(2**20)])
    tokens = torch.where(torch.arange(16) < lengths[:, None], torch.arange(64).view(4, 16), -1).int()
    return History(tokens, lengths, lengths, ints([0] * 4), ints([8, 2, 8, 0]))


@pytest.mark.parametrize(("block", "taps"), [(1, 2), (4, 2), (3, 4)])
def test_convolve(dtype, block, taps):
    rows, base, dynamic = torch.randn(12, 560), torch.randn(taps, 560), torch.randn(12, 2, taps, 35).to(dtype)
    for side, (inputs, residual) in enumerate([(rows.to(dtype), None), (rows, torch.randn(12, 560))]):
        found = gpu.convolve(moved(inputs), moved(base), moved(dynamic)[:, side], block, moved(residual))
        assert_close(found, cpu.convolve(inputs, base, dynamic[:, side], block, residual), dtype)


def test_walk_candidates(dtype):
    sampling = SamplingState(torch.tensor([0.0, 0.7, 9.0, 0.0]), *[ints([0] * 4)] * 3, torch.tensor([1, -2, 3, 4]))
    hidden, codebooks = torch.randn(20, 24).to(dtype), Codebooks(*torch.randn(2, 300, 24).to(dtype))
    arguments = (history(), sampling, BATCH, *torch.randn(20, 300).topk(12), hidden, codebooks)
    gpu.walk_candidates(*(theirs := moved(arguments)))
    cpu.walk_candidates(*arguments)
    assert torch.equal(theirs[0].tokens.cpu(), arguments[0].tokens)
    assert (arguments[0].tokens != history().tokens).sum(1).tolist() == [5, 2, 5, 0]


def test_a_block_of_drafts_is_picked_as_its_steps_would_be():
    logits, ids, expected = torch.randn(20, 300), torch.randperm(300).int(), history()
    for step, own in enumerate(logits.split(4)):
        cpu.pick_drafts(expected, BATCH, own, ids, step)
    for kernels, move in ((cpu, lambda value: value), (gpu, moved)):
        kernels.pick_drafts(*(arguments := move((history(), BATCH, logits, ids))), 0)
        assert torch.equal(arguments[0].tokens.cpu(), expected.tokens)


@pytest.mark.parametrize(("vocab", "step"), [(300, 0), (2500, 2)])
def test_pick_and_look_up(dtype, vocab, step):
    logits, table = torch.randn(4, vocab), torch.randn(vocab, 24).to(dtype)
    logits[0, -1] = 9
    for ids in (None, torch.randperm(vocab).int()):
        theirs = moved(arguments := (history(), BATCH, logits, ids, step, table))
        assert torch.equal(gpu.pick_and_look_up(*theirs).cpu(), cpu.pick_and_look_up(*arguments))
        assert torch.equal(theirs[0].tokens.cpu(), arguments[0].tokens)


def test_keys_and_values_are_cached_without_queries(dtype):
    rows, cache = torch.randn(9, 64).to(dtype), random_cache(2, 32, dtype)
    inputs = AttentionInputs(random_linear(128, 64, dtype), random_norm(32), random_norm(32))
    arguments = Stream(rows.float(), rows), inputs, layout_of([(2, 14, 5), (0, 0, 4)], 32), cache
    gpu.project_qkv(*(theirs := moved(arguments)))
    cpu.project_qkv(*arguments)
    for found, expected in zip(theirs[-1][:2], cache[:2], strict=True):
        assert_close(found, expected, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy warns of each NaN.
def test_the_logits_of_an_overflow_give_real_ids(dtype):
    fillers = torch.tensor([torch.nan, torch.inf, -torch.inf])
    logits = fillers[torch.randint(3, (4, 30))].repeat_interleave(1000, dim=1)
    gpu.pick_and_look_up(*(theirs := moved((history(), BATCH, logits, None, 0, torch.randn(30000, 8).to(dtype)))))
    assert all(0 <= theirs[0].tokens[slot, length] < 30000 for slot, length in enumerate([5, 9, 1]))
