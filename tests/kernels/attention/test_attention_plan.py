"""The plan gives every row each of its keys once, in parts that end at the fixed cuts."""

import random

import pytest
import torch

from draftline.kernels.gpu.attention import plan
from draftline.kernels.records import Layout, Rows, Runs, TreeRows
from draftline.rounds.index import ancestor_table
from tests.support.kernel_inputs import DEVICE, ints, moved
from tests.support.paged_text import cuts

HEADS, KV_HEADS, FEATURES, BLOCKS = 32, 8, 128, 132
STARTS = [0, *cuts(2**20 + 2**16)]
DEPTHS, PARENTS = [0, 1, 1, 2, 2, 3], [-1, -1, 0, 1, 3]


def planned(runs, tile_rows=8, scratch=2**26, with_trees=False, cluster=0, window=None):
    """The items, each as a list of its fields, and the room for partial results."""
    positions = ints([position for run in runs for position in run])
    nodes = ints([row if len(run) == len(DEPTHS) else 0 for run in runs for row in range(len(run))])
    tree = TreeRows(nodes, ints(DEPTHS), ints(ancestor_table(PARENTS))) if with_trees else None
    rows = Rows(torch.zeros_like(positions), positions, None, None)
    layout = moved(Layout(rows, Runs([len(run) for run in runs], DEVICE), None, None, tree, window=window))
    blocks = plan.Blocks(FEATURES, tile_rows, BLOCKS, cluster)
    work, _ = plan.plan_for(layout, torch.empty(scratch, device=DEVICE), HEADS, KV_HEADS, blocks)
    return work.items[: work.counters[plan.ITEM_COUNT.value]].tolist(), len(work.partials)


def spans_of(item):
    return (item[plan.LAST_KEY] - STARTS[item[plan.SEGMENT]]) // 128 + 1


@pytest.mark.parametrize("seed", range(6))
def test_each_row_gets_each_key_once(seed):
    rng, with_trees = random.Random(seed), seed % 2 == 1
    ends = [rng.choice(STARTS[1 : rng.choice([9, 60, len(STARTS)])]) + rng.randint(-2, 7) for _ in range(5)]
    runs = [range(end - rng.choice([1, 6, 6, 40]), end) for end in ends]
    items, room = planned(runs, rng.choice([4, 32]), rng.choice([2**18, 2**26]), with_trees)
    assert_each_key_once(runs, items, room, with_trees)


@pytest.mark.parametrize(("end", "with_trees", "blocks"), [(600, False, 5), (1280, False, 10), (600, True, 10)])
def test_a_cluster_gives_each_segment_a_block(end, with_trees, blocks):
    runs = [range(end - 6, end), range(100, 101)]
    items, room = planned(runs, with_trees=with_trees, cluster=16)
    assert [item[plan.ROWS] > 0 for item in items] == [rank < count for count in (blocks, 1) for rank in range(16)]
    assert_each_key_once(runs, [item for item in items if item[plan.ROWS]], room, with_trees)


@pytest.mark.parametrize("cluster", [0, 16])
def test_a_window_deep_in_a_text_is_spread_by_spans(cluster):
    items, _ = planned([range(100_000, 100_001)], cluster=cluster, window=1024)
    items = sorted((item for item in items if item[plan.ROWS]), key=lambda item: item[plan.PART])
    expected = [(span, 98_977, min(span * 128 + 127, 100_000)) for span in range(773, 782)]
    assert [(item[plan.SEGMENT], item[plan.FIRST_KEY], item[plan.LAST_KEY]) for item in items] == expected


def test_items_of_two_spans_are_not_folded_in_a_cluster():
    items, _ = planned([range(1407, 1409)], cluster=16)
    assert all(item[plan.ROWS] for item in items)


def assert_each_key_once(runs, items, room, with_trees):
    lasts = [
        run[0] + DEPTHS[row] if with_trees and len(run) == 6 else run[row] for run in runs for row in range(len(run))
    ]
    taken = []
    for row, last in enumerate(lasts):
        own = [item for item in items if 0 <= row - item[plan.ROW] < item[plan.ROWS]]
        own.sort(key=lambda item: item[plan.PART])
        reached = 0
        for part, item in enumerate(own):
            assert (item[plan.PART], item[plan.PARTS]) == (part, len(own))
            assert item[plan.TILE_ITEMS] == sum(other[plan.TILE] == item[plan.TILE] for other in items)
            assert STARTS[item[plan.SEGMENT]] == reached or reached > last
            assert part == 0 or item[plan.LAST_KEY] < STARTS[item[plan.SEGMENT] + 1]
            reached = item[plan.LAST_KEY] + 1
            if len(own) > 1:
                taken.append(item[plan.FIRST_PARTIAL] + (row - item[plan.TILE_ROW]) * len(own) + part)
        assert reached > last
    assert len(set(taken)) == len(taken)
    assert all(0 <= place < room for place in taken)


@pytest.mark.parametrize(
    ("runs", "tile_rows"),
    [
        ([range(120_000, 120_006)], 8),
        ([range(30_000, 30_008)] * 6, 8),
        ([range(100_000, 100_001)] + [range(600, 601)] * 15, 8),
        ([range(256), range(120_000, 120_006)], 32),
    ],
    ids=["drafts", "a batch of drafts", "one long among short", "beside a prefill"],
)
def test_no_block_is_left_with_a_long_context_alone(runs, tile_rows):
    items, _ = planned(runs, tile_rows)
    share = sum(map(spans_of, items)) * KV_HEADS / BLOCKS
    assert max(map(spans_of, items)) <= share


def test_a_prefill_that_fills_the_gpu_needs_no_partial_results():
    items, _ = planned([range(100_000, 100_512)], tile_rows=32)
    assert [item[plan.PARTS] for item in items] == [1] * 16
