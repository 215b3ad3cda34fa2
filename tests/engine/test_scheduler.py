"""The scheduler and the KV cache manager, without any tensor."""

import random
from collections import Counter, deque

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
from tests.support.engine import sequence_for

MAX_DRAFTS, ROUNDS_PER_LAUNCH = 3, 3
OVERRUN = (2 * ROUNDS_PER_LAUNCH + 1) * (MAX_DRAFTS + 1)


def scheduler_for(blocks, slots=8, budget=64):
    cache = KVCacheManager(BlockPool(blocks), MAX_DRAFTS, has_drafter=True)
    return Scheduler(cache, EditPool(1), slots, budget, break_even=40)


def next_token(text):
    return hash(text) % 3


class PretendLoop:
    """Its device runs each round at once, but the host learns the results a launch later. A cell of its cache holds
    the whole text that was written up to it."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.rng, self.cache, self.texts, self.in_flight = scheduler, rng, {}, {}, deque()

    def step(self):
        plan = self.scheduler.schedule(can_preempt=not self.in_flight)
        if plan:
            self.check_books()
            self.texts |= {sequence: tuple(sequence.prefill_ids.tolist()) for sequence in plan.admitted}
            can_repeat = not plan.prefills and not plan.decoding[0].request.client_drafts
            rounds = self.scheduler.repeat(plan, self.rng.randint(1, ROUNDS_PER_LAUNCH)) if can_repeat else 1
            self.in_flight.append([result for _ in range(rounds) for result in self.run(plan)])
        elif not self.in_flight:
            return False
        if not plan or len(self.in_flight) == 2:
            for sequence, tokens in self.in_flight.popleft():
                sequence.in_flight -= 1
                if not sequence.is_done and sequence.append(tokens)[1]:
                    self.scheduler.finish(sequence)
        return True

    def run(self, plan):
        work = [(*chunk, 0) for chunk in plan.prefills]
        work += [
            (s, len(self.texts[s]) - 1, len(self.texts[s]), self.rng.randint(0, MAX_DRAFTS)) for s in plan.decoding
        ]
        holders = Counter(block for sequence in self.scheduler.running for block in sequence.blocks)
        results = []
        for sequence, start, end, accepted in work:
            text, has_tokens = self.texts[sequence], end == len(self.texts[sequence])
            for _ in range(has_tokens * (accepted + 1)):
                text += (next_token(text),)
            self.write(sequence, range(start, end + accepted), text)
            if has_tokens:
                # Rejected drafts, then the drafter's steps.
                spoiled = range(end + accepted, len(text) + MAX_DRAFTS)
                self.write(sequence, spoiled, None)
                assert all(holders[sequence.blocks[position // PAGE]] == 1 for position in spoiled)
                results.append((sequence, list(text[end:])))
                self.texts[sequence] = text
        for sequence, _, end, _ in work:
            assert all(self.cache[cell(sequence, at)] == self.texts[sequence][: at + 1] for at in range(end))
        return results

    def write(self, sequence, positions, text):
        self.cache |= {cell(sequence, position): text and text[: position + 1] for position in positions}

    def check_books(self):
        running, pool = self.scheduler.running, self.scheduler.cache.pool
        assert len({sequence.slot for sequence in running}) == len(running)
        assert all(len(set(sequence.blocks)) == len(sequence.blocks) for sequence in running)
        held = {block for sequence in running for block in sequence.blocks}
        assert pool.used == len(held) and held <= set(range(1, pool.size + 1))
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)


def cell(sequence, position):
    return sequence.blocks[position // PAGE], position % PAGE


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


def run_until(loop, is_reached):
    for _ in range(2000):
        if is_reached():
            return
        loop.step()
    pytest.fail("it never happened")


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
