"""The scheduler and the KV cache manager, without any tensor."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.request import ClientDrafts
from draftline.engine.scheduling import scheduler as scheduling
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.scheduler import Scheduler
from draftline.kernels.records import PAGE
from tests.engine.pretend_loop import MAX_DRAFTS, OVERRUN, PretendLoop, next_token, run_until
from tests.support.engine import sequence_for


def scheduler_for(blocks, slots=8, budget=64):
    cache = KVCacheManager(BlockPool(blocks), MAX_DRAFTS, has_drafter=True)
    return Scheduler(cache, EditPool(1), slots, budget, break_even=40)


def test_every_sequence_reads_its_own_text_and_every_block_comes_back(monkeypatch):
    preemptions = []

    @settings(derandomize=True, deadline=None, max_examples=60)
    @given(st.integers(0, 10**6), st.integers(12, 30), st.integers(1, 8), st.integers(1, 70), st.sampled_from([0, 64]))
    def check(seed, size, slots, budget, horizon):
        monkeypatch.setattr(scheduling, "_HORIZON", horizon)
        rng, scheduler = random.Random(seed), scheduler_for(size, slots, budget)
        loop, stems = PretendLoop(scheduler, rng), [[rng.randrange(3) for _ in range(60)] for _ in range(2)]
        everyone, cancelled = [], set()
        while len(everyone) < 10 or scheduler.running or scheduler.waiting:
            if len(everyone) < 10 and rng.random() < 0.3:
                prompt = rng.choice(stems)[: rng.randint(1, 60)]
                options = {
                    "priority": rng.choice([0, 0, -1, 1]),
                    "client_drafts": rng.choice([None] * 4 + [ClientDrafts((1,))]),
                }
                everyone.append(
                    sequence_for(prompt, rng.randint(1, min(size * PAGE - OVERRUN - len(prompt), 120)), **options)
                )
                scheduler.add(everyone[-1])
            if rng.random() < 0.01 and (live := [*scheduler.running, *scheduler.waiting]):
                cancelled.add(victim := rng.choice(live))
                scheduler.finish(victim)
            assert loop.step() or not (scheduler.running or scheduler.waiting)
        for sequence in everyone:
            text = tuple(sequence.text().tolist())
            assert all(text[at] == next_token(text[:at]) for at in range(sequence.prompt_length, len(text)))
            assert (
                len(sequence.tokens) == sequence.max_tokens or sequence in cancelled or sequence.request.client_drafts
            )
        assert sorted(scheduler.cache.pool.take(size)) == list(range(1, size + 1))
        preemptions.append(scheduler.preemptions)

    check()
    assert sum(map(bool, preemptions)) > 20


def started(blocks, *sequences, slots=8):
    loop = PretendLoop(scheduler_for(blocks, slots), random.Random(0))
    for sequence in sequences:
        loop.scheduler.add(sequence)
    run_until(loop, lambda: all(sequence.tokens for sequence in sequences))
    return loop


def test_answers_without_a_cap_start_together_and_the_newest_gives_way():
    old, new = sequence_for([1] * 5, 280), sequence_for([2] * 5, 280)
    loop = started(20, old, new)
    run_until(loop, lambda: loop.scheduler.preemptions)
    assert (loop.scheduler.running, loop.scheduler.waiting) == ([old], [new])
    assert 120 < len(new.tokens) < 160
    run_until(loop, lambda: new.is_done)
    assert len(old.tokens) == len(new.tokens) == 280


def test_a_preempted_sequence_resumes_from_the_prefix_cache():
    low, urgent = sequence_for([1] * 40, 200, priority=1), sequence_for([2], 3)
    loop = started(20, low, slots=1)
    run_until(loop, lambda: len(low.tokens) > 30)
    loop.scheduler.add(urgent)
    run_until(loop, lambda: urgent.is_done and low.slot >= 0)
    assert loop.scheduler.preemptions == 1
    assert low.num_cached_tokens == (len(low.prefill_ids) - 1) // PAGE * PAGE >= 64


def test_priority_orders_the_queue_and_equals_do_not_preempt():
    first, *others = (sequence_for([1, n], 5, priority=priority) for n, priority in enumerate([-1, 2, 0, -1, 0]))
    loop = started(20, first, slots=1)
    for sequence in others:
        loop.scheduler.add(sequence)
    run_until(loop, lambda: all(sequence.is_done for sequence in others))
    assert [others.index(s) for s in sorted(others, key=lambda s: s.usage.first_scheduled_ns)] == [2, 1, 3, 0]
    assert loop.scheduler.preemptions == 0


@pytest.mark.parametrize(("seconds_waited", "is_served"), [(0, False), (31, True)])
def test_a_stream_of_urgent_requests_starves_no_other(seconds_waited, is_served):
    loop, low = started(20, slots=1), sequence_for([1], 20, priority=100)
    low.usage.arrival_ns -= seconds_waited * 10**9
    loop.scheduler.add(low)
    for _ in range(100):
        loop.scheduler.add(sequence_for([2], 2))
        loop.step()
    assert low.is_done == is_served


@pytest.mark.parametrize(("tokens_left", "admitted"), [(200, 0), (4, 1)])
def test_a_newcomer_waits_if_it_would_soon_be_preempted(tokens_left, admitted):
    loop = started(17, sequence_for([1] * 100, tokens_left))
    loop.scheduler.add(sequence_for([2] * 100, 100))
    assert len(loop.scheduler.schedule().admitted) == admitted


def test_the_longest_unused_prefix_is_evicted_from_its_end():
    pool = BlockPool(4)
    for keys in ([b"a", b"ab"], [b"c", b"cd"]):
        pool.publish(blocks := pool.take(2), keys)
        pool.release(blocks)
    pool.take(1)
    assert [len(pool.find(keys)) for keys in ([b"c", b"cd"], [b"a", b"ab"])] == [2, 1]
