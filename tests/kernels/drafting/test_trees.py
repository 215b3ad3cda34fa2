"""The kernels for trees, in Triton against the CPU's."""

import pytest
import torch

from draftline.kernels.records import History, Nodes, TreeRows
from draftline.kernels.trees import BEAM, Candidates, Verdicts
from tests.support.kernel_inputs import (
    assert_close,
    cpu,
    gpu,
    ints,
    layout_of,
    moved,
    random_cache,
    trees_by_slot,
)

BATCH, LENGTHS, DEPTH, KEPT = ints([2, 3, 0]), ints([5, 9, 14, -(2**20)]), 3, 14
"""Slot 3 is padding."""
TREES = trees_by_slot([[-1, 0, 1, -1, 3, 0], [-1, -1, -1, 2, 3, 0], [-1, 0, 1, -1, -1, 4], [-1, 0, 1, 1, 1, 1]])


def grown(kernels, make_logits, token_ids, batch=BATCH):
    torch.manual_seed(0)
    place, size = moved if kernels is gpu else lambda value: value, (4, 1 + (DEPTH + 1) * BEAM)
    candidates = Candidates(torch.zeros(size).int(), torch.zeros(size), torch.zeros(*size, DEPTH + 1).int())
    history = History(torch.full((4, 32), -1).int(), LENGTHS, LENGTHS, LENGTHS, LENGTHS)
    nodes = Nodes(torch.zeros(4 * KEPT).int(), torch.zeros(4 * KEPT, DEPTH + 1).int(), KEPT)
    candidates, history, nodes, batch, token_ids = place((candidates, history, nodes, batch, token_ids))
    levels = []
    for level in range(DEPTH):
        rows = len(batch) * (BEAM if level else 1)
        logits, hidden = place((make_logits(rows), torch.randn(rows, 2100)))
        levels += kernels.grow_trees(candidates, batch, logits, token_ids, hidden, level)
    kernels.prune_trees(candidates, history, batch, nodes, DEPTH)
    return [part.cpu() for part in (history.tokens, *nodes[:2], *candidates, *levels)]


@pytest.mark.parametrize(
    "vocab", [1100, pytest.param(16384, marks=pytest.mark.gpu), pytest.param(151_936, marks=pytest.mark.gpu)]
)
def test_growing_and_pruning(vocab):
    token_ids, batch = (torch.arange(vocab).int() * 3, BATCH[:1]) if vocab < 10**4 else (None, BATCH)
    found, expected = (grown(each, lambda rows: 3 * torch.randn(rows, vocab), token_ids, batch) for each in (gpu, cpu))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (found[0][2] >= 0).nonzero()[:, 0].tolist() == list(range(14, 14 + KEPT - 1))


@pytest.mark.parametrize("kernels", [cpu, gpu], ids=["cpu", "gpu"])
def test_any_logits_give_a_tree(kernels):
    """As after top-k of 1, or an overflow."""

    def make_logits(rows):
        logits = torch.tensor([-torch.inf, torch.nan, torch.inf])[torch.arange(rows) % 3, None].repeat(1, 40)
        return logits.index_fill(1, torch.tensor([7]), 0.0)

    tokens, depths, ancestors = grown(kernels, make_logits, None, BATCH[2:])[:3]
    assert 0 <= tokens[0, 5 : 4 + KEPT].min() <= tokens.max() < 40 and tokens[0, 5] == 7
    assert depths[: DEPTH + 1].tolist() == ancestors[DEPTH].tolist() == list(range(DEPTH + 1))
    for node in range(1, KEPT):
        depth, path = depths[node], ancestors[node]
        assert path[depth - 1] < node and (path[depth:] == node).all()
        assert torch.equal(path[:depth], ancestors[path[depth - 1], :depth]) and depths[path[depth - 1]] == depth - 1


@pytest.mark.parametrize("nodes", [TREES, TREES.of(0)], ids=["own", "shared"])
def test_following(nodes):
    def follow(kernels, seed):
        torch.manual_seed(seed)
        drafts, chosen = torch.randint(2, (3, 5)).int(), torch.randint(2, (3, 6)).int()
        drafts[1] = -1
        sizes = (3, 6), (3,), (3, 9), (3,), (3, 3, 2, DEPTH + 1)
        verdicts, tables = (
            Verdicts(*(torch.zeros(size).int() for size in sizes)),
            torch.randperm(16).view(2, 4, 2).int(),
        )
        arguments = drafts, chosen, nodes, BATCH, LENGTHS, torch.arange(18).view(3, 6).int(), *tables, verdicts
        kernels.follow_trees(*(arguments := moved(arguments) if kernels is gpu else arguments))
        return [part.tolist() for part in arguments[-1]]

    found = [follow(gpu, seed) for seed in range(8)]
    assert found == [follow(cpu, seed) for seed in range(8)]
    assert {count for _, counts, *_ in found for count in counts} == {1, 2, 3, 4}


def test_moving_rows(dtype):
    planes, moves = torch.randn(3, 20, 1100).to(dtype), ints([[[0, 2, 3], [0, 1, 2]], [[9, 10, 9], [9, 10, 9]]])
    gpu.move_rows(found := moved(planes), moved(moves))
    assert torch.equal(found.cpu(), planes[:, [0, 2, 3, *range(3, 20)]])


def test_attention_follows_each_slots_own_tree(dtype):
    window = 3 if dtype == torch.float32 else None
    cache, queries = random_cache(2, 64, dtype), torch.randn(12, 4, 64).to(dtype)
    layout = layout_of([(2, 125, 6), (1, 40, 6)], 64)._replace(
        tree=TreeRows(ints([*range(6)] * 2), *TREES), window=window
    )
    expected = []
    for slot, first, own in ((2, 125, queries[:6]), (1, 40, queries[6:])):
        alone = layout_of([(slot, first, 6)], 64)._replace(
            tree=TreeRows(ints(range(6)), *TREES.of(slot)), window=window
        )
        expected.append(cpu.attend(own, cache, alone, 0.125))
    assert torch.equal(cpu.attend(queries, cache, layout, 0.125), torch.cat(expected))
    assert_close(gpu.attend(*moved((queries, cache, layout)), 0.125), torch.cat(expected), dtype)
