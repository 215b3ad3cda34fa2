"""Rounds with a budget: each request's length follows the head's confidence, and no answer changes."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from draftline.engine.request import Guide, Penalties, Returns, Sampling
from tests.engine.conftest import start_tiny
from tests.support.engine import as_on_a_gpu, random_ids, request, run_together
from tests.support.shapes import always_shaped

SETTINGS = {"speculation__share_drafts": True, "engine__max_batch_size": 16, "engine__max_batch_tokens": 64}
SCORED = {"returns": Returns(generation_logits=True)}
CONTROLS = [
    {"sampling": Sampling(1.0, top_k=1)},
    {"sampling": Sampling()},
    {"penalties": Penalties(1.3, 0.5, 0.5)},
    {"guide": Guide("regex", "[a-m ]{900}")},
]


def crowd(count, tokens):
    options = [*CONTROLS, *[{}] * (count - len(CONTROLS))]
    return [
        request(random_ids(3, n), tokens, **{"sampling": Sampling(6.0, seed=n)} | SCORED | own)
        for n, own in enumerate(options)
    ]


def with_and_without(engine, requests):
    return [run_together(engine, [replace(each, num_draft_tokens=k) for each in requests]) for k in (None, 0)]


def hold_until_submitted(engine, count):
    """Else the first requests may end while a later one's guide compiles."""
    submit, tickets, have_come = engine.submit, [], threading.Event()

    def counting(*arguments):
        tickets.append(submit(*arguments))
        if len(tickets) == count:
            have_come.set()
        return tickets[-1]

    engine.submit = counting
    engine._post(lambda: have_come.wait(60))


def test_requests_share_a_rounds_drafts_and_no_answer_changes(tiny, device):
    with start_tiny(tiny, device, "eagle", engine__cuda_graphs=False, **SETTINGS) as engine:
        specs, shapes, lengths = always_shaped(as_on_a_gpu(engine)), engine.parts.loop.shapes, []
        shapes.learn = lambda plan, spec, report, before: lengths.append([row[1] for row in report]) or []
        hold_until_submitted(engine, 15)
        answers, plain = with_and_without(engine, crowd(15, 20))
    assert {spec.budget for spec in specs} == {0, 64} and max(map(sum, lengths)) == 64 - 16
    # With top-k of 1 the head is sure of every draft. The first of these rounds follows shorter chains.
    assert all(own[0] == 5 > min(own) for own in lengths[1:] if len(own) == 15) and len(lengths[3]) == 15
    assert [a.ids for a in answers] == [a.ids for a in plain]
    assert all(np.allclose(a.logits, b.logits, atol=1e-3) for a, b in zip(answers, plain, strict=True))


@pytest.mark.gpu
def test_budgets_give_the_bits_of_plain_rounds_with_the_graphs_of_the_start(tiny):
    with start_tiny(tiny, "cuda", "eagle", dtype="bfloat16", **SETTINGS) as engine:
        graphs, specs = set(engine.parts.state.graphs.captured), always_shaped(engine)
        answers, plain = with_and_without(engine, crowd(15, 200))
        assert set(engine.parts.state.graphs.captured) == graphs
    assert any(spec.budget for spec in specs) and all(answer.usage.accepted_draft_tokens for answer in answers[4:])
    assert all(np.array_equal(a.logits, b.logits) for a, b in zip(answers, plain, strict=True))
