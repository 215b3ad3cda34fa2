"""A send or a poll is a round trip to Triton. While one request's lasts, the others are served."""

import threading

import numpy as np
import pytest

from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.serving.frontend import Frontend
from tests.support.server import wait_for


class Caller:
    wanted = ("output_ids",)

    def __init__(self, stalls_in=None):
        self._stalls_in = stalls_in
        self.is_stalled, self.may_go_on, self.has_ended = (threading.Event() for _ in range(3))
        self.ids, self.error, self.has_left = [], None, False

    def _call(self, name):
        if name == self._stalls_in:
            self.is_stalled.set()
            self.may_go_on.wait()

    def send(self, outputs, is_last):
        self.ids += outputs["output_ids"].ravel().tolist()
        if is_last:
            self._call("last send")
            self.has_ended.set()

    def fail(self, error):
        self.error = error
        self.has_ended.set()

    def is_cancelled(self):
        self._call("poll")
        return self.has_left


@pytest.fixture(scope="module")
def frontend(target):
    settings = load_settings(None, {"model": str(target.folder), "target_device": "cpu", "engine.kv_cache_gib": 0.1})
    frontend = Frontend(settings)
    frontend.engine.set_result(Engine(settings, tokenizer=frontend.tokenizer))
    yield frontend
    frontend.close()


def ask(frontend, caller, tokens):
    values = {"input_ids": [5, 6, 7], "max_tokens": [tokens], "end_id": [-1]}
    inputs = {name: np.array([value], np.int32) for name, value in values.items()}
    frontend.handle(inputs | dict.fromkeys(["stream", "exclude_input_in_output"], np.array([[True]])), caller)
    return caller


@pytest.mark.parametrize(("call", "tokens"), [("last send", 2), ("poll", 300)])
def test_a_stalled_call_holds_up_no_other_answer(frontend, call, tokens):
    crowd = ask(frontend, Caller(), 2000)
    slow = ask(frontend, Caller(stalls_in=call), tokens)
    try:
        assert slow.is_stalled.wait(60)
        other = ask(frontend, Caller(), 5)
        assert other.has_ended.wait(60)
    finally:
        slow.may_go_on.set()
        crowd.has_left = True

    wait_for(lambda: frontend.requests_in_flight == 0)
    assert (len(other.ids), other.error) == (5, None)
    assert (len(slow.ids), slow.error) == (tokens, None)
