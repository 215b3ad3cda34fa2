"""The kernels for requests' controls, against their references."""

import pytest
import torch

from draftline.kernels.controls import (
    ANY_TOKEN,
    BIASED,
    GUIDED,
    MAX_TOP_LOG_PROBS,
    PENALISED,
    SCORED,
    Controls,
    Masks,
    stamp,
)
from draftline.kernels.records import History
from draftline.rounds.index import nodes_of
from tests.support.kernel_inputs import DEVICE, cpu, gpu, ints, moved, trees_by_slot

VOCAB, SLOTS, WIDTH = 9001, 4, 5
PARENTS = {"chain": [-1, 0, 1, 2], "tree": [-1, -1, 0, 2]}
OWN_TREES = [[-1, 0, -1, 2, 3], [-1, -1, 1, 0, 2], [-1, 0, 1, 0, 0], [-1, 0, 1, -1, -1], [-1, 0, 1, 1, 1]]
"""By slot, with a node more than the round verifies."""
BATCH = [2, 0, SLOTS, 1, 3]
BANS = [[10**6, 7, 3, ANY_TOKEN], [10**6, 8, 1, 2], [11, 9, ANY_TOKEN, ANY_TOKEN], [10**6, 6, 0, 0]]


class Round:
    """Slot 0 has every control, 1 a penalty and bans, 2 a guide after a prefill, and 3 none."""

    def __init__(self, kernels, shape):
        torch.manual_seed(0)
        place = moved if kernels is gpu else lambda value: value
        tokens = torch.randint(0, 4, (SLOTS + 1, 32), dtype=torch.int32)
        tokens[0, 13] = -1
        zeros = ints([0] * (SLOTS + 1))
        self.history = place(History(tokens, ints([10, 1, 7, 9, -999]), zeros, zeros, zeros))
        self.nodes = place(trees_by_slot(OWN_TREES) if shape == "own" else nodes_of(PARENTS[shape], tokens.device))
        self.batch, self.is_decoding, self.bans = place((ints(BATCH), ints([0, 1, 0, 1, 1]), ints(BANS * 70)))
        flags = ints([BIASED | PENALISED | SCORED | GUIDED, PENALISED | SCORED, GUIDED, 0, 0])
        strengths = torch.tensor([1.3, 0.5, 0.25])[:, None].repeat(1, SLOTS + 1)
        bans = ints([280, 3, 0, 0, 0]), zeros + 4, torch.tensor([self.bans.data_ptr()] * (SLOTS + 1))
        dense = torch.randn(SLOTS, VOCAB), torch.randint(-5, 3, (SLOTS, VOCAB), dtype=torch.int32).clamp(min=0)
        self.controls = place(Controls(flags, *strengths, ints([20, 0, 0, 0, 0]), zeros + 5, *bans, *dense))
        bits = torch.randint(-(2**31), 2**31, (SLOTS, WIDTH + 1, -(-VOCAB // 32)), dtype=torch.int32)
        shared = bits, torch.zeros(SLOTS, dtype=torch.int64)
        self.masks = Masks(*(part.pin_memory() if DEVICE.type == "cuda" else part for part in shared), place(ints([3])))
        self.logits = place((4 * torch.randn(len(BATCH), WIDTH, VOCAB)).round(decimals=1))
        self.report = place(torch.randint(0, 4, (len(BATCH), 2 * WIDTH + 1), dtype=torch.int32))
        self.report[:, 0] = 3


def both(function, shape="chain"):
    return [[part.cpu() for part in function(kernels, Round(kernels, shape))] for kernels in (gpu, cpu)]


@pytest.mark.parametrize("shape", [*PARENTS, "own"])
def test_bias_penalties_guides_and_bans(shape):
    def process(kernels, r):
        before, raw = r.logits.clone(), torch.zeros_like(r.logits)
        kernels.adjust_logits(r.logits, raw, r.history, r.batch, r.is_decoding, r.nodes, r.controls, r.masks)
        kernels.ban_tokens(r.logits, r.history, r.batch, r.nodes, r.controls)
        return r.logits, raw, before

    actual, expected = both(process, shape)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)
    logits, raw, before = actual
    assert (logits != before).flatten(1).any(dim=1).tolist() == [True, True, False, True, False]
    assert torch.equal(raw[[1, 3]], before[[1, 3]])
    assert logits[3, :, 9].isinf().all() and 0 < logits[3, :, 7:9].isinf().sum() < 2 * WIDTH


@pytest.mark.parametrize("with_paths", [False, True])
def test_scores_and_counts_of_the_committed_tokens(with_paths):
    def record(kernels, r):
        scores = r.logits.new_zeros(len(BATCH), WIDTH, 1 + 2 * MAX_TOP_LOG_PROBS)
        paths = r.nodes.ancestors.new_tensor([[0, 1, 3, 4, 4]] * len(BATCH)) if with_paths else None
        r.logits[1, 0, [5, 5 + 8192]] = 99.0  # The same lane twice.
        kernels.score_tokens(r.logits, r.batch, r.report, paths, r.controls, scores)
        kernels.count_tokens(r.batch, r.report, r.controls)
        return scores, r.controls.counts

    actual, expected = both(record)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    assert actual[0][1, 0, 1 + MAX_TOP_LOG_PROBS :][:2].tolist() == [5, 5 + 8192]


@pytest.mark.parametrize(("written", "slot"), [(stamp(5, 10), 0), (stamp(5, 9), SLOTS), (stamp(4, 10), SLOTS)])
def test_a_sequence_whose_masks_are_late_sits_the_round_out(written, slot):
    def wait(kernels, r):
        r.masks.stamps[0] = written
        kernels.await_masks(r.history.lengths, r.batch, r.batch.clone(), r.is_decoding, r.controls, r.masks)
        return [r.batch]

    assert [batch.tolist() for (batch,) in both(wait)] == [[2, slot, SLOTS, 1, 3]] * 2
