"""What others get while a long prompt is read. Rounds and arithmetic are counted, never timed."""

from itertools import count

import pytest

from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.request import Returns
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.prefill_budget import attention_break_even
from draftline.engine.scheduling.scheduler import Scheduler
from tests.support.engine import sequence_for, start_engine
from tests.support.tiny_models import save_tiny_model

BUDGET, BREAK_EVEN = 2048, attention_break_even(4096)
_first_ids = count()


@pytest.fixture
def scheduler():
    return Scheduler(KVCacheManager(BlockPool(2**14), 8, has_drafter=False), EditPool(1), 128, BUDGET, BREAK_EVEN)


def add(scheduler, length, max_tokens=1, **options):
    scheduler.add(sequence := sequence_for([next(_first_ids)] * length, max_tokens, **options))
    return sequence


def step(scheduler):
    plan = scheduler.schedule()
    for sequence in [chunk.sequence for chunk in plan.prefills if chunk.is_last] + plan.decoding:
        sequence.in_flight -= 1
        if sequence.append([0])[1]:
            scheduler.finish(sequence)
    return plan


def until_first_token(scheduler, sequence):
    plans = []
    while not sequence.tokens:
        plans.append(step(scheduler))
    return plans


def begun(scheduler, length, rounds=1, **options):
    sequence = add(scheduler, length, **options)
    for _ in range(rounds):
        step(scheduler)
    return sequence


def test_streams_decode_in_every_round_and_rounds_cost_alike(scheduler):
    streams = [add(scheduler, 5, 1000) for _ in range(8)]
    step(scheduler)
    plans = until_first_token(scheduler, add(scheduler, 120_000))

    assert all(plan.decoding == streams for plan in plans)
    chunks = [chunk for plan in plans[:-1] for chunk in plan.prefills]
    costs = [(end - start) * (1 + start / BREAK_EVEN) / BUDGET for _, start, end in chunks]
    assert min(costs) > 0.7 and max(costs) <= 1.5
    assert {end - start + len(streams) for _, start, end in chunks} == {2048, 1024, 512}


def test_a_prompt_alone_is_read_in_full_chunks(scheduler):
    assert len(until_first_token(scheduler, add(scheduler, 50 * BUDGET))) == 50


@pytest.mark.parametrize(("length", "rounds"), [(100, 1), (1024, 1), (4000, 4)])
def test_a_short_newcomer_overtakes_the_prompt_being_read_and_those_in_the_queue(scheduler, length, rounds):
    begun(scheduler, 100_000, rounds=30)
    for other in (100_000, 15_000):
        add(scheduler, other)
    assert len(until_first_token(scheduler, add(scheduler, length))) == rounds


def test_a_long_prompt_that_is_mostly_cached_counts_as_short(scheduler):
    until_first_token(scheduler, turn := add(scheduler, 40_000))
    begun(scheduler, 40_000)
    scheduler.add(next_turn := sequence_for([*turn.prefill_ids, 1, 2, 3], 1))
    assert len(until_first_token(scheduler, next_turn)) == 1


@pytest.mark.parametrize("returns", [Returns(), Returns(context_logits=True)])
def test_newcomers_leave_a_long_prompt_half_of_each_round(scheduler, returns):
    long = begun(scheduler, 6 * BUDGET)
    for _ in range(10):
        for _ in range(8):
            add(scheduler, 400, returns=returns)
        step(scheduler)
    assert long.tokens


def test_prompts_of_like_length_are_read_in_order(scheduler):
    prompts = [add(scheduler, length) for length in (8000, 7000, 8000, 6000)]
    plans = until_first_token(scheduler, prompts[-1])
    assert [chunk.sequence for plan in plans for chunk in plan.prefills if chunk.is_last] == prompts
    assert len(plans) == -(-29_000 // BUDGET)


def test_priority_comes_before_length(scheduler):
    long = begun(scheduler, 10 * BUDGET)
    humble, urgent = add(scheduler, 10, priority=1), add(scheduler, 20 * BUDGET, priority=-1)
    until_first_token(scheduler, urgent)
    assert long.num_computed_tokens == BUDGET and humble.slot < 0
    until_first_token(scheduler, humble)
    assert long.tokens


def test_a_newcomer_passes_a_prompt_that_waits_for_the_pool(scheduler):
    begun(scheduler, 150_000)
    blocked = add(scheduler, 150_000)
    assert len(until_first_token(scheduler, add(scheduler, 100))) == 1
    assert blocked.slot < 0


@pytest.mark.parametrize(("limit", "is_cut"), [(40_000, False), (10**7, True)])
def test_the_context_is_the_models_own_as_far_as_the_pool_allows(tmp_path, limit, is_cut):
    save_tiny_model(tmp_path, max_position_embeddings=limit)
    with start_engine(tmp_path, engine__kv_cache_gib=0.1) as engine:
        config, pool = engine.parts.state.config, 16 * engine.stats().total_blocks
        assert engine.max_context == (pool - config.overrun if is_cut else limit)
        assert config.capacity <= pool
