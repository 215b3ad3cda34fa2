"""Feeds, called with plain tritonclient."""

import json
import queue
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.server import tensors

STREAM = {"input_ids": [40], "max_tokens": 60, "end_id": -1, "num_draft_tokens": 0}
STREAM |= {"stream": True, "exclude_input_in_output": True}


def ids_of(responses):
    return [id_ for response in responses for id_ in response["output_ids"].flatten().tolist()]


def test_a_feed_previews_answers_that_their_own_calls_carry_whole(server):
    feed, events = secrets.token_hex(16), queue.SimpleQueue()
    with triton.InferenceServerClient(server.url) as client, ThreadPoolExecutor() as pool:
        client.start_stream(lambda result, error: events.put(error or result))
        client.async_stream_infer("orchestrator", tensors("orchestrator", {"open_feed": feed}))
        # The same stream keeps the order, so the feed is open once its twin is refused.
        client.async_stream_infer("orchestrator", tensors("orchestrator", {"open_feed": feed}))
        assert "open already" in str(events.get(timeout=120))
        assert server.client.status()["requests"] == 0
        asked = {"a": STREAM, "b": STREAM | {"input_ids": [41]}, "scored": STREAM | {"return_log_probs": True}}
        calls = {name: pool.submit(server.stream, "orchestrator", name, feed=feed, **asked[name]) for name in asked}
        answers = {name: call.result() for name, call in calls.items()}
    # Leaving the block has waited for the server to end the idle feed.
    previews = [item for _ in range(events.qsize()) for item in json.loads(events.get().as_numpy("previews").item())]

    assert {name for name, *_ in previews} == {"a", "b"}
    assert len(answers["scored"]) > 1 and ids_of(answers["scored"]) == ids_of(answers["a"])
    for name in "ab":
        (whole,), text, ids = answers[name], "", []
        for _, start, new_text, new_ids in (item for item in previews if item[0] == name):
            assert start == len(ids)
            text, ids = text + new_text, ids + new_ids
        assert len(ids_of([whole])) == 60 and ids_of([whole])[: len(ids)] == ids
        assert whole["text_output"].item().decode().startswith(text)


def test_a_request_whose_feed_is_elsewhere_streams_on_its_own_call(server):
    responses = server.stream("orchestrator", "a", feed=secrets.token_hex(16), **STREAM)
    assert len(responses) > 1 and ids_of(responses) == ids_of(server.stream("orchestrator", **STREAM))


def test_a_feed_needs_a_secret_and_a_stream(server):
    with pytest.raises(InferenceServerException, match="secret of 16 to 64 bytes, got 4"):
        server.stream("orchestrator", open_feed="mine")
    with pytest.raises(InferenceServerException, match="needs a decoupled model"):
        server.infer("orchestrator_unary", open_feed=secrets.token_hex(16))
