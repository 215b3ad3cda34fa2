"""The sharing of a round's tokens, in Triton against the CPU's."""

import pytest
import torch

from draftline.kernels.budgets import Shares
from draftline.kernels.records import History, SharedRuns
from tests.support.kernel_inputs import assert_close, cpu, gpu, ints, layout_of, moved, random_cache


def shared(kernels, tokens, lengths, confidence, drafts, budget):
    count = len(lengths)
    shares = Shares(*(torch.zeros(size).int() for size in (count + 1, budget, budget, (count, drafts + 1))))
    arguments = History(tokens.clone(), *[lengths] * 4), confidence, torch.arange(count).int().flip(0), shares
    kernels.share_budget(*(arguments := moved(arguments) if kernels is gpu else arguments))
    return [part.tolist() for part in (arguments[0].tokens, *arguments[3])]


@pytest.mark.parametrize("kernels", [cpu, gpu], ids=["cpu", "gpu"])
def test_the_likeliest_drafts_get_the_tokens(kernels):
    """A sure draft after an unsure one is worth little. Entries are the slots in reverse, and slot 0 is padding."""
    tokens = ints([[-1] * 4, [9, 1, 2, 3], [9, 4, 5, 6], [9, 7, -1, -1]])
    confidence = torch.tensor([[1, 1, 1], [0.2, 1, 1], [0.9, 0.9, 0.9], [0.5, 1, 1]]).log()
    tokens, starts, entries, offsets, logit_tokens = shared(kernels, tokens, ints([-999, 1, 1, 1]), confidence, 3, 8)
    assert tokens[1:] == [[9, -1, -1, -1], [9, 4, 5, 6], [9, 7, -1, -1]] and starts == [0, 2, 6, 7, 8]
    assert (entries, offsets) == ([0, 0, 1, 1, 1, 1, 2, 3], [-1, 0, -1, 0, 1, 2, -1, -1])
    assert logit_tokens == [[0, 1, 1, 1], [2, 3, 4, 5], [6] * 4, [7] * 4]


@pytest.mark.parametrize(("count", "drafts", "budget"), [(8, 5, 32), (48, 8, 431), (128, 3, 129)])
def test_any_confidence_fills_the_budget(count, drafts, budget):
    torch.manual_seed(0)
    tokens, lengths = torch.randint(-1, 9, (count, 20)).int(), torch.randint(1, 9, (count,)).int()
    confidence = torch.rand(count, 8).round(decimals=1).log()
    confidence[1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    found, expected = (shared(kernels, tokens, lengths, confidence, drafts, budget) for kernels in (gpu, cpu))
    assert found == expected


def test_a_drafts_confidence_is_its_log_probability():
    logits, lengths = 3 * torch.randn(2, 17_000), ints([1, 1])
    logits[0, :16_384] = -torch.inf
    for kernels, place in ((cpu, lambda value: value), (gpu, moved)):
        history, confidence = place((History(torch.zeros(2, 9).int(), *[lengths] * 4), torch.zeros(2, 4)))
        kernels.pick_drafts(history, place(ints([1, 0])), place(logits), None, 2, confidence)
        torch.testing.assert_close(confidence[:, 2].cpu(), logits.log_softmax(1).amax(1).flip(0))


@pytest.mark.parametrize("heads", [4, 64], ids=["whole runs", "cut runs"])
def test_attention_over_runs_that_only_the_device_knows(heads):
    cache, queries = random_cache(2, 64, torch.float16), torch.randn(9, heads, 64).half()
    layout = layout_of([(2, 125, 6), (1, 40, 1), (0, 9, 2)], 64)
    shared = moved(layout)._replace(runs=SharedRuns(moved(ints([0, 6, 7, 9])), 6))
    found = gpu.attend(*moved((queries, cache)), shared, 0.125)
    assert_close(found, cpu.attend(queries, cache, layout, 0.125), torch.float16)
