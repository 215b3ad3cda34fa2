"""LocalEngine answers as the client does."""

import pytest
import torch

from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.local import LocalEngine
from draftline_client import InvalidRequestError, UnavailableError
from tests.support.tiny_vision import HIDDEN, user_message


def start(target):
    values = {"model": str(target.folder), "draft": str(target.draft_folder), "target_device": "cpu"}
    return LocalEngine(load_settings(None, values | {"engine.kv_cache_gib": 0.1}))


@pytest.fixture(scope="module")
def local(target):
    with start(target) as engine:
        yield engine


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "Hello", "echo": True},
        {"messages": user_message(None, "What is it?"), "images": True},
        {"input_embeds": torch.linspace(-1, 1, 3 * HIDDEN).view(3, HIDDEN).bfloat16()},
        {"prompt": "Hello", "temperature": 1.0, "seed": 5, "num_return_sequences": 2},
        {"prompt": "Hello", "beam_width": 3},
    ],
)
def test_answers_equal_the_servers(local, client, photo, options):
    options = options | {"max_tokens": 10, "num_draft_tokens": 3, "images": [photo] * ("images" in options)}
    assert local.generate(**options) == local.stream(**options).answer() == client.generate(**options)


def test_errors_are_the_clients(local):
    with pytest.raises(InvalidRequestError, match=r"^max_tokens must be"):
        local.generate("Hello", max_tokens=0)


def test_cancel_ends_a_stream(local):
    stream = local.stream("Hello", max_tokens=2000, ignore_eos=True)
    next(stream)
    stream.cancel()
    assert stream.answer().finish_reason is None


def test_closing_fails_what_runs_and_what_comes(target):
    with start(target) as engine:
        stream = engine.stream("Hello", max_tokens=2000, ignore_eos=True)
        next(stream)
    for attempt in (stream.answer, lambda: engine.generate("Hello")):
        with pytest.raises(UnavailableError):
            attempt()


def test_priority_and_salt_reach_the_engine(local, monkeypatch):
    requests, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *call: requests.append(call[1]) or submit(*call))
    local.generate("Hello", max_tokens=1, priority=-3, cache_salt="tenant é")
    local.generate("Hello", max_tokens=1)
    assert [(request.priority, request.cache_salt) for request in requests] == [(-3, "tenant é"), (0, "")]
