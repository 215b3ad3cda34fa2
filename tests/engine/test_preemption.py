"""A preempted request gives what it gives alone: bit for bit on a GPU, and to 1e-4 on a CPU."""

import queue
import time
from functools import partial

import numpy as np
import pytest
import torch

from draftline.engine.request import Guide, Penalties, Returns, Sampling
from draftline.engine.scheduling import scheduler
from draftline.prompts.prompt import Prompt
from tests.engine.conftest import DRAFTERS, start_tiny
from tests.support.engine import as_on_a_gpu, random_edits, random_ids, request, run, run_together

TOKENS = 48


def mixed_requests():
    embeddings = torch.randn(30, 64, generator=torch.Generator().manual_seed(0)) / 4
    ids, scored = np.array([-1] * 30 + [5, 6], dtype=np.int32), {"returns": Returns(True, 2)}
    kinds = [
        (random_ids(20, 1), {}),
        (random_ids(9, 2), {"sampling": Sampling(2.0, 50, 0.9, seed=7)}),
        (random_ids(17, 3), {"penalties": Penalties(1.2, 0.3, 0.4, False), "logit_bias": {40: 6.0, 41: 6.0}}),
        (random_ids(5, 4), {"guide": Guide("regex", "([a-f]{3}-[0-9]{2} ){30}"), "sampling": Sampling(5.0)}),
        (
            Prompt(ids, embeddings, np.arange(30, dtype=np.int32)[None].repeat(3, axis=0) // 2),
            {"edits": random_edits(3)},
        ),
        (random_ids(30, 5), {"min_tokens": 40, "end_ids": (7,), "logit_bias": {7: 99.0}, "bad_ids": ((8, 9),)}),
    ]
    return [request(prompt, TOKENS, **options | scored) for prompt, options in kinds]


def dtype_on(device):
    return "float32" if device == "cpu" else "bfloat16"


@pytest.fixture(scope="module")
def alone(tiny, device):
    with start_tiny(tiny, device, "none", dtype=dtype_on(device)) as engine:
        return [run_together(engine, [each])[0] for each in mixed_requests()]


def start_cramped(tiny, device, drafter, monkeypatch, **settings):
    """Its pool holds all six prompts, but only about three answers."""
    engine = start_tiny(tiny, device, drafter, dtype=dtype_on(device), **settings)
    pool = engine.parts.loop.scheduler.cache.pool
    pool.take(pool.size - 19)
    monkeypatch.setattr(scheduler, "_HORIZON", 0)
    return as_on_a_gpu(engine) if device == "cpu" else engine


@pytest.mark.parametrize(
    ("drafter", "prefix_cache"), [*((name, True) for name in ["none", *DRAFTERS]), ("eagle", False)]
)
def test_preemption_changes_no_token_and_no_log_probability(tiny, device, alone, monkeypatch, drafter, prefix_cache):
    requests, preempted = mixed_requests(), set()
    with start_cramped(tiny, device, drafter, monkeypatch, engine__prefix_cache=prefix_cache) as engine:
        books = engine.parts.loop.scheduler
        preempt = books._preempt

        def note(sequence):
            preempted.update(
                n
                for n, each in enumerate(requests)
                if sequence.tokens and each.prompt.ids.tolist() == sequence.request.prompt.ids.tolist()
            )
            preempt(sequence)

        monkeypatch.setattr(books, "_preempt", note)
        for shift in range(4 * len(requests)):  # The newest are preempted, so each kind takes a turn there.
            if len(preempted) == len(requests):
                break
            order = np.roll(range(len(requests)), 2 * shift + shift // 3).tolist()
            engine._post(partial(time.sleep, 0.05))  # Lets them all arrive before a quick GPU has answered one.
            for number, answer in zip(order, run_together(engine, [requests[n] for n in order]), strict=True):
                assert (answer.ids, answer.finish_reason) == (alone[number].ids, alone[number].finish_reason)
                tolerance = 1e-4 if device == "cpu" else 0
                np.testing.assert_allclose(answer.log_probs, alone[number].log_probs, rtol=0, atol=tolerance)
    assert preempted == set(range(len(requests)))
    assert books.cache.pool.free == 19


def test_a_twin_is_still_always_right_after_a_preemption(tiny, device, monkeypatch):
    with start_cramped(tiny, device, "twin", monkeypatch) as engine:
        answers = run_together(engine, [request(random_ids(20, seed), 90, num_draft_tokens=3) for seed in range(4)])
        assert engine.stats().preemptions
    assert all(answer.usage.accepted_draft_tokens == answer.usage.draft_tokens > 50 for answer in answers)


def test_context_logits_arrive_once_and_whole(tiny, device):
    """The listener runs on the loop's thread, so the urgent request arrives in the middle of the other's prefill."""
    asked, updates = request(random_ids(200), 40, returns=Returns(context_logits=True), priority=1), queue.SimpleQueue()
    with start_tiny(tiny, device, "none", engine__max_batch_size=2) as engine:
        (expected,) = run_together(engine, [asked])
        seen = []

        def interrupt(update):
            seen.append(update)
            if len(seen) in (4, 30):
                engine.submit(request([1, 2], 2), print)

        engine.submit(
            request([3], 60), lambda update: (len(seen) or engine.submit(asked, updates.put), interrupt(update))
        )
        found = [updates.get(timeout=60) for _ in range(40)]
        assert engine.stats().preemptions == 2
    assert [token for update in found for token in update.token_ids] == expected.ids
    assert [update.context_logits is not None for update in found] == [True] + [False] * 39
    np.testing.assert_allclose(found[0].context_logits, expected.updates[0].context_logits, atol=1e-4)


def test_a_chat_without_a_cap_keeps_no_other_waiting(tiny):
    """The pool holds one context."""
    with start_tiny(tiny, "cpu", "none", engine__kv_cache_gib=2.6e-4) as engine:
        assert engine.max_context <= 16 * engine.stats().total_blocks < 1.1 * engine.max_context
        long, short = run_together(engine, [request(random_ids(9), None), request(random_ids(4, 1), 5)])
        assert short.ids == run(engine, random_ids(4, 1), 5).ids
    assert len(long.ids) == engine.max_context - 9
    assert short.usage.last_token_ns < long.usage.last_token_ns
