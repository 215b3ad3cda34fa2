"""However a request ends, its tensors are freed at once. Under Triton they lie in /dev/shm."""

import gc
import threading
import weakref

import numpy as np
import pytest

from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.serving.frontend import Frontend
from draftline.serving.protocol.channel import describe
from draftline_client.tensors import DTYPES, INPUTS
from tests.support.engine import linked
from tests.support.server import wait_for
from tests.support.tiny_vision import HIDDEN

IDS = {"input_ids": [40, 41, 42]}
ROWS = np.ones((3, HIDDEN))
LONG = IDS | {"max_tokens": 2000, "end_id": -1, "stream": True}
GUIDE = {"guided_decoding_guide_type": b"regex"}


class Caller:
    """Keeps only the outcome, as Triton does."""

    wanted = ("text_output", "output_ids")

    def __init__(self, outcomes, after_first_chunk=None):
        self._outcomes, self._after_first_chunk = outcomes, after_first_chunk
        self._has_chunk = threading.Event()

    def send(self, outputs, is_last):
        if self._after_first_chunk == "break":
            raise RuntimeError("the response does not fit")
        self._has_chunk.set()
        if is_last:
            self._outcomes.append("OK")

    def fail(self, error):
        self._outcomes.append(describe(error)[0])

    def is_cancelled(self):
        return self._after_first_chunk == "cancel" and self._has_chunk.is_set()


@pytest.fixture(scope="module", params=["beside the engine", "over the link"])
def frontend(target, request):
    values = {"model": str(target.folder), "draft": str(target.draft_folder), "target_device": "cpu"}
    settings = load_settings(None, values | {"engine.kv_cache_gib": 0.1})
    frontend = Frontend(settings)
    with Engine(settings, tokenizer=frontend.tokenizer) as engine, linked(engine) as (server, client):
        frontend.engine.set_result(client if request.param == "over the link" else engine)
        yield frontend
        wait_for(lambda: server.requests_in_flight == engine.stats().used_blocks == 0)
        frontend.close()


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


def send(frontend, values, after_first_chunk):
    """Returns the outcome, and weak references to the channel and the tensors."""
    values, outcomes = {"max_tokens": 6} | values, []
    inputs = {name: np.array([np.atleast_1d(value)], DTYPES[INPUTS[name].datatype]) for name, value in values.items()}
    caller = Caller(outcomes, after_first_chunk)
    frontend.handle(inputs, caller)
    (outcome,) = wait_for(lambda: outcomes)
    return outcome, {name: weakref.ref(held) for name, held in (inputs | {"channel": caller}).items()}


@pytest.mark.parametrize(
    ("values", "after_first_chunk", "expected"),
    [
        pytest.param(IDS, None, "OK", id="unary"),
        pytest.param(IDS | {"stream": True}, None, "OK", id="streamed"),
        pytest.param({"input_embeds": ROWS}, None, "OK", id="embeddings"),
        pytest.param(IDS | {"embedding_add_ids": [40], "embedding_add_rows": ROWS[:1]}, None, "OK", id="edits"),
        pytest.param({"text_input": b"Hi", "image_bytes_input": np.zeros((1, 9, 9, 3))}, None, "OK", id="image"),
        pytest.param(IDS | {"top_k": 9, "num_return_sequences": 2}, None, "OK", id="samples"),
        pytest.param(IDS | {"beam_width": 2}, None, "OK", id="beams"),
        pytest.param(IDS | {"return_log_probs": True, "repetition_penalty": 1.2}, None, "OK", id="scores"),
        pytest.param(IDS | GUIDE | {"guided_decoding_guide": b"[a-z]{20}"}, None, "OK", id="guide"),
        pytest.param(LONG | GUIDE | {"guided_decoding_guide": b"a+", "stop_words": b"aa"}, None, "OK", id="stop word"),
        pytest.param(IDS | {"temperature": -1}, None, "INVALID_ARGUMENT", id="bad control"),
        pytest.param({"input_ids": [10**6]}, None, "INVALID_ARGUMENT", id="bad prompt"),
        pytest.param({"text_input": b"Hi", "image": b"no image"}, None, "INVALID_ARGUMENT", id="bad image"),
        pytest.param(IDS | GUIDE | {"guided_decoding_guide": b"(["}, None, "INVALID_ARGUMENT", id="bad guide"),
        pytest.param(LONG, "cancel", "CANCELLED", id="cancelled"),
        pytest.param(LONG | {"num_return_sequences": 2, "top_k": 9}, "cancel", "CANCELLED", id="cancelled samples"),
        pytest.param(LONG, "break", "INTERNAL", id="failed send"),
    ],
)
def test_nothing_of_a_request_outlives_it(frontend, without_collector, values, after_first_chunk, expected):
    outcome, held = send(frontend, values, after_first_chunk)

    assert outcome == expected
    wait_for(lambda: not any(reference() is not None for reference in held.values()), seconds=10)
