"""When rounds get dynamic trees or a budget, with given costs and outcomes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from draftline.drafters.choice import DrafterChoice
from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.scheduling import shape_planner
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan
from draftline.engine.scheduling.shape_planner import ShapePlanner
from draftline.rounds.batch_config import BatchConfig
from tests.support.engine import sequence_for

CONFIG = BatchConfig(8, 16, 100, 8, 8, 99, (), 0, 1, (), "float32", False, tree_drafts=31)


def planning(blocks=9):
    sequence, cache = sequence_for([1, 2], 9), KVCacheManager(BlockPool(blocks), 8, True)
    sequence.draft_limit, sequence.is_adaptive, sequence.proposed = 8, True, 8
    chains = RoundPlanner(CONFIG, DrafterChoice("eagle"), None)
    return SimpleNamespace(plan=Plan([], [], [sequence]), chains=chains, trees=ShapePlanner(CONFIG, chains, cache))


def share_of_trees(parts, acceptance, tree_cost, rescue=1, rounds=1200, size=31):
    """A draft costs a tenth of a plain round. Where a tree's chain fails, its branches give `rescue` tokens.
    Trees of another size than `size` are slow."""
    rng, policy, trees = np.random.default_rng(0), parts.chains.policy, []
    spec = None
    for _ in range(rounds):
        before, spec = spec, parts.trees.revise(parts.plan, parts.chains.spec(parts.plan))
        depth = spec.proposals or 0
        passed = min(rng.geometric(1 - acceptance) - 1, depth)
        if spec.tree:
            parts.trees.record_cost(spec, tree_cost if spec.drafts == size else 9)
            rescued = rescue * (passed < depth and bool(before and before.tree))  # A chain's drafts have no branches.
            parts.trees.learn(parts.plan, spec, [[1 + passed + rescued, depth, *[0] * 9, passed]], before)
        else:
            policy.record_cost(1, depth, 1 + depth / 10)
        policy.record_acceptance([(depth, passed)])
        trees.append(spec.drafts == size)
    return np.mean(trees[rounds // 2 :])


@pytest.mark.parametrize(
    ("acceptance", "tree_cost", "rescue", "wins"),
    [(0.65, 1.7, 1, True), (0.65, 2.6, 1, False), (0.65, 1.7, 0, False), (0.999, 2.0, 1, False)],
)
def test_trees_are_used_where_they_are_quicker(acceptance, tree_cost, rescue, wins):
    share = share_of_trees(planning(), acceptance, tree_cost, rescue)
    assert share > 0.95 if wins else share < 0.02


def test_the_quicker_of_two_trees_is_used():
    assert share_of_trees(planning(), 0.65, 1.7, size=15) > 0.95


@pytest.mark.parametrize(("gain", "wins"), [(1.1, True), (1.0, False)])
def test_a_budget_is_used_where_it_gains_more_than_it_costs(gain, wins):
    config = replace(CONFIG, max_batch_size=16, shares_drafts=True)
    chains, plan = RoundPlanner(config, DrafterChoice("eagle"), None), Plan([], [], planning().plan.decoding * 16)
    shapes, rng, used = ShapePlanner(config, chains, None), np.random.default_rng(0), []
    for _ in range(4000):
        spec = shapes.revise(plan, chains.spec(plan))
        passed = np.minimum(rng.geometric(0.35, 16) - 1, 3 if spec.budget else spec.drafts)
        if spec.budget:
            shapes.record_cost(spec, 1.05)
            shapes.learn(plan, spec, [[gain * (1 + count), 3] for count in passed], spec)
        else:
            chains.policy.record_cost(16, spec.drafts, 1 if spec.drafts <= 3 else 2)
            chains.policy.record_acceptance((spec.drafts, count) for count in passed)
        used.append(spec.budget > 0)
    assert np.mean(used[3000:]) > 0.9 if wins else np.mean(used[3000:]) < 0.1


def test_trees_come_back_after_easy_text_and_after_a_slow_spell():
    parts = planning()
    share_of_trees(parts, 0.999, 4.0)
    assert share_of_trees(parts, 0.65, 1.7) > 0.95


def test_probes_do_not_wear_down_what_trees_are_known_to_give(monkeypatch):
    parts = planning()
    share_of_trees(parts, 0.65, 1.85, size=15)
    with monkeypatch.context() as patch:  # Thousands of probes, as in a server that has run for an hour.
        patch.setattr(shape_planner, "_LAUNCHES_PER_PROBE", 4)
        share_of_trees(parts, 0.65, 4.0, rounds=8000)
    assert share_of_trees(parts, 0.65, 1.85, size=15, rounds=2400) > 0.95


def test_without_free_blocks_there_are_only_chains():
    assert share_of_trees(planning(blocks=2), 0.65, 1.7, rounds=100) == 0
