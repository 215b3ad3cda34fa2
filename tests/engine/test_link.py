"""An engine in another process behaves as one in the same."""

import os
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from draftline.engine.request import Guide, Returns, Sampling
from draftline.errors import InvalidRequest, Overloaded
from draftline.prompts.prompt import EmbeddingEdits, Prompt
from draftline.serving.link.connection import Connection
from tests.support.engine import linked, random_ids, request, run, run_together
from tests.support.server import wait_for

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)


@pytest.fixture
def engine(engines):
    return engines("blurred")


@pytest.fixture
def client(engine):
    with linked(engine) as (server, client):
        yield client
        wait_for(lambda: server.requests_in_flight == engine.stats().used_blocks == 0)


def endless(client, **options):
    """Its ticket and its updates, once it runs."""
    updates = queue.SimpleQueue()
    ticket = client.submit(request(random_ids(5), client.max_context - 5, **options), updates.put)
    updates.get(timeout=60)
    return ticket, updates


def test_every_kind_of_request_gets_the_same_answer(engine, client):
    rows = torch.randn(40, 2 * engine.hidden_size, generator=torch.Generator().manual_seed(0))[::2, ::2]
    edits = EmbeddingEdits(torch.tensor([7]), rows[:1], torch.ones(1))
    requests = [
        request(random_ids(30)),
        request(random_ids(9), sampling=Sampling(1.0, seed=3), num_sequences=3),
        request(random_ids(9), beam_width=3, num_sequences=2),
        request(Prompt(np.full(20, -1, np.int32), rows.bfloat16())),
        request([7, 8, 9], edits=edits),
        request(random_ids(9), guide=Guide("regex", "[a-z]{9}")),
        request(random_ids(9), returns=Returns(log_probs=True, generation_logits=True, prompt_log_probs=2)),
    ]
    near = run_together(engine, requests)
    with ThreadPoolExecutor(4) as pool:
        far = [answer for answers in pool.map(lambda one: run_together(client, [one]), requests) for answer in answers]

    assert [(a.ids, a.finish_reason) for a in far] == [(a.ids, a.finish_reason) for a in near]
    assert all(answer.usage.arrival_ns < answer.usage.last_token_ns for answer in far)
    np.testing.assert_allclose(far[-1].logits, near[-1].logits, atol=1e-4)
    np.testing.assert_array_equal(far[-1].updates[0].prompt_scores.ids, near[-1].updates[0].prompt_scores.ids)


def test_a_refusal_is_raised_by_submit(engine, client):
    with pytest.raises(InvalidRequest) as near:
        run(engine, [1], max_tokens=-1)
    with pytest.raises(InvalidRequest) as far:
        client.submit(request([1], max_tokens=-1), print)

    assert str(far.value) == str(near.value)
    assert len(run(client, [1], 3).ids) == 3


def test_a_fault_arrives_with_its_traceback(engine, client, monkeypatch):
    class UnpicklableError(Exception):
        pass

    def break_down(*_):
        raise UnpicklableError("no luck")

    monkeypatch.setattr(engine, "submit", break_down)
    with pytest.raises(RuntimeError, match="UnpicklableError: no luck") as raised:
        run(client, [1])

    assert "in break_down" in raised.value.__notes__[0]


def test_a_stop_ends_one_sequence_and_a_cancel_all(engine, client):
    ticket, _ = endless(client, sampling=Sampling(1.0), num_sequences=3)
    wait_for(lambda: engine.stats().running == 3)
    ticket.stop(1)
    wait_for(lambda: engine.stats().running == 2)
    ticket.cancel()
    generated = engine.stats().generated_tokens
    wait_for(lambda: engine.stats().running == 0)

    assert engine.stats().generated_tokens - generated < engine.max_context / 2


def test_a_slow_submission_holds_up_no_other(engine, client, monkeypatch):
    submit, entered, released = engine.submit, threading.Event(), threading.Event()

    def slowly(asked, listener):
        if asked.max_tokens == 2:
            entered.set()
            released.wait()
        return submit(asked, listener)

    monkeypatch.setattr(engine, "submit", slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(run, client, [1], 2)
        try:
            assert entered.wait(60)
            assert len(run(client, [1], 3).ids) == 3
        finally:
            released.set()
        assert len(slow.result().ids) == 2


@pytest.mark.parametrize("end", [0, 1], ids=["server", "client"])
def test_a_lost_link_ends_its_requests_on_both_sides(engine, end):
    with linked(engine) as ends:
        _, updates = endless(ends[1])
        ends[end].close()
        while not isinstance(event := updates.get(timeout=60), Exception):
            assert not event.finish_reason

        assert isinstance(event, Overloaded)
        wait_for(lambda: engine.stats().used_blocks == 0)
        with pytest.raises(Overloaded, match="closed the link"):
            run(ends[1], [1])


def test_tensors_keep_their_type_and_shape(device):
    tensors = [torch.empty(0, 4), torch.tensor(True), torch.arange(2**19).view(2, -1).T, torch.ones(3).half()[1:]]
    here, there = map(Connection, socket.socketpair())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(here.send, tensors)
        torch.testing.assert_close(there.receive(), tensors, rtol=0, atol=0)
    here.close()
    there.close()


def test_another_user_is_refused(device, monkeypatch):
    here, there = socket.socketpair()
    user = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    with there, pytest.raises(PermissionError, match=f"belongs to user {user}"):
        Connection(here)
