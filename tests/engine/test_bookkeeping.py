"""The scheduler, the block pool, the stop rules and the draft length, without any tensor."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.prefix_hashes import PrefixHashes
from draftline.engine.request import ClientDrafts
from draftline.engine.scheduling.draft_length import DraftLengthPolicy
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.scheduler import Scheduler
from draftline.engine.sequence import Sequence
from draftline.kernels.records import PAGE
from tests.support.engine import request

seeded = settings(derandomize=True, deadline=None, max_examples=150)
tokens = st.integers(0, 3)


def sequence_for(ids, max_tokens, end_ids=(), **options):
    asked = request(ids, max_tokens, **options)
    return Sequence(asked, 0, print, max_tokens, frozenset(end_ids), PrefixHashes(asked.prompt, b"").of)


@seeded
@given(st.lists(st.lists(tokens, min_size=1, max_size=6), min_size=1), st.integers(1, 20), st.data())
def test_blocks_of_tokens_stop_where_single_tokens_would(rounds, max_tokens, data):
    ends = data.draw(st.sets(tokens, max_size=1))
    words = tuple(data.draw(st.lists(st.lists(tokens, min_size=1, max_size=3).map(tuple), max_size=2)))
    text, expected = [token for block in rounds for token in block], None
    for count in range(1, len(text) + 1):
        if text[count - 1] in ends:
            expected = text[: count - 1], "stop"
        elif any(tuple(text[:count][-len(word) :]) == word for word in words):
            expected = text[:count], "stop"
        elif count == max_tokens:
            expected = text[:count], "length"
        if expected:
            break

    sequence, emitted = sequence_for([1], max_tokens, ends, stop_ids=words), []
    for block in rounds:
        kept, reason = sequence.append(block)
        emitted += kept
        if reason:
            break
    assert (emitted, reason) == (expected or (text, None))


@seeded
@given(st.integers(0, 10**6), st.integers(8, 40), st.integers(1, 8), st.integers(1, 70))
def test_every_sequence_reads_its_own_text_and_every_block_comes_back(seed, size, slots, budget):
    """A cell of the pretend cache holds the whole text that was written up to it."""
    rng, pool, cache = random.Random(seed), BlockPool(size), {}
    scheduler = Scheduler(pool, EditPool(1), slots, budget, overrun=4)
    stems = [[rng.randrange(3) for _ in range(80)] for _ in range(2)]
    arriving = [
        sequence_for(
            rng.choice(stems)[: rng.randint(1, 80)],
            rng.randint(1, 40),
            client_drafts=rng.choice([None, None, None, ClientDrafts((1,))]),
        )
        for _ in range(12)
    ]
    everyone, started = list(arriving), []

    def cell(sequence, position):
        return sequence.blocks[position // PAGE], position % PAGE

    def text_of(sequence):
        return (*sequence.request.prompt.ids.tolist(), *sequence.tokens)

    for _ in range(5000):
        if arriving and rng.random() < 0.3:
            scheduler.waiting.append(arriving.pop(0))
        if rng.random() < 0.02 and (live := [*scheduler.running, *scheduler.waiting]):
            scheduler.finish(rng.choice(live))
        plan = scheduler.next_plan(is_patient=rng.random() < 0.5)
        if plan is None:
            assert not scheduler.running and not scheduler.waiting
            if arriving:
                continue
            break
        started += plan.admitted
        assert sum(end - start for _, start, end in plan.prefills) <= budget
        assert len({sequence.slot for sequence in scheduler.running}) == len(scheduler.running) <= slots
        holders = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert pool.used == len(holders) <= size and 0 not in holders
        work = plan.prefills + [(each, len(text_of(each)) - 1, len(text_of(each))) for each in plan.decoding]
        for sequence, start, end in work:
            cache |= {cell(sequence, position): text_of(sequence)[: position + 1] for position in range(start, end)}
        for sequence, _, end in work:
            text = text_of(sequence)
            assert all(cache[cell(sequence, position)] == text[: position + 1] for position in range(end))
            if end == len(text):
                sequence.in_flight -= 1
                if sequence.append([rng.randrange(3)])[1]:
                    scheduler.finish(sequence)
    assert all(sequence.is_done for sequence in everyone)
    assert started == [sequence for sequence in everyone if sequence.slot >= 0]
    assert pool.used == 0
    assert sorted(pool.reserve(size)[0]) == list(range(1, size + 1))


@pytest.mark.parametrize(
    ("running", "waiting", "is_patient", "admitted"),
    [(9, 2, True, 0), (9, 2, False, 2), (9, 3, True, 3), (4, 1, True, 1)],
)
def test_only_a_few_newcomers_among_many_sequences_wait_for_others(running, waiting, is_patient, admitted):
    scheduler = Scheduler(BlockPool(64), EditPool(1), 16, 100, overrun=4)
    scheduler.waiting.extend(sequence_for([1, 2], 9) for _ in range(running))
    assert len(scheduler.next_plan(is_patient=True).admitted) == running
    scheduler.waiting.extend(sequence_for([1, 2], 9) for _ in range(waiting))

    plan = scheduler.next_plan(is_patient)

    assert (len(plan.admitted), len(plan.decoding)) == (admitted, running)


def test_the_longest_unused_prefix_is_evicted_from_its_end():
    pool = BlockPool(4)
    for keys in ([b"a", b"ab"], [b"c", b"cd"]):
        blocks, _ = pool.reserve(2, keys)
        pool.publish(blocks, keys)
        pool.release(blocks)
    pool.reserve(1)
    assert pool.reserve(2, [b"c", b"cd"])[1] == 2
    assert pool.reserve(2, [b"a", b"ab"]) is None
    assert pool.reserve(1, [b"a"])[1] == 1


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
