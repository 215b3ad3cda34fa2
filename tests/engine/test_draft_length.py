"""The automatic draft length, with given costs and acceptance."""

import numpy as np
import pytest

from draftline.engine.scheduling.draft_length import DraftLengthPolicy


def run_policy(policy, acceptance, cost_per_draft, rounds=2000, late=0):
    """Tokens per unit of time, where plain decoding makes 1. A share `late` of the rounds seem to take far longer."""
    rng, made, spent, previous = np.random.default_rng(0), 0, 0, 0
    for _ in range(rounds):
        length = policy.choose(8)
        offered, previous = min(length, previous), length
        accepted = np.minimum(rng.geometric(1 - acceptance, 8) - 1, offered)
        cost = 1 + cost_per_draft * length
        policy.record_cost(8, length, cost + (rng.exponential(5) if late and rng.random() < late else 0))
        policy.record_acceptance((offered, count) for count in accepted)
        made, spent = made + 1 + accepted.mean(), spent + cost
    return made / spent


@pytest.mark.parametrize(
    ("acceptance", "cost_per_draft"), [(0.9, 0.03), (0.7, 0.1), (0.5, 0.25), (0.7, 1.0), (0.01, 0.1)]
)
@pytest.mark.parametrize("on_cpu", [False, True])
def test_the_draft_length_nears_the_best_down_to_none(acceptance, cost_per_draft, on_cpu):
    best = max((1 - acceptance ** (k + 1)) / (1 - acceptance) / (1 + cost_per_draft * k) for k in range(9))
    assert run_policy(DraftLengthPolicy(8, on_cpu), acceptance, cost_per_draft) > 0.97 * best


def test_late_launches_do_not_mislead_the_draft_length():
    undisturbed = run_policy(DraftLengthPolicy(8), 0.7, 0.1)
    assert run_policy(DraftLengthPolicy(8), 0.7, 0.1, late=0.5) > 0.97 * undisturbed


def test_on_a_cpu_finding_that_drafts_lose_costs_little():
    """Each draft costs most of a plain round, as in a large batch."""
    assert run_policy(DraftLengthPolicy(8, on_cpu=True), 0.65, 0.85, rounds=100) > 0.95


def test_no_more_is_drafted_than_the_answers_have_room_for():
    assert [DraftLengthPolicy(8, on_cpu=True).choose(1, room) for room in (0, 1, 100)] == [0, 1, 3]


def test_drafting_resumes_when_it_pays_again():
    policy = DraftLengthPolicy(8)
    run_policy(policy, 0.01, 0.1)
    run_policy(policy, 0.8, 0.1, rounds=1000)
    assert run_policy(policy, 0.8, 0.1) > 2.2
