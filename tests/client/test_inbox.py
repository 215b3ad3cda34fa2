"""A feed and a request's own call race each other. The reader sees each token once, whichever wins."""

import json

import numpy as np
import pytest

from draftline_client.aio.stream import Inbox

A, B = (0, "é", [1]), (1, "bc", [2, 3])
SO_FAR, REST = ("ébcd", [1, 2, 3, 4]), ("e", [5])


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([SO_FAR, REST], id="no feed"),
        pytest.param([A, B, SO_FAR, REST], id="in order"),
        pytest.param([A, SO_FAR, B, REST], id="a late preview"),
        pytest.param([B, SO_FAR, REST], id="a lost preview"),
        pytest.param([A, A, B, SO_FAR, REST], id="a retry"),
    ],
)
def test_the_chunks_join_to_the_answer(events):
    inbox = Inbox()
    for event in events:
        if len(event) == 3:
            inbox.add_preview(event[0], event[1], list(event[2]))
        else:
            text, ids = event
            inbox.add_response({"text_output": np.array([text.encode()], object), "output_ids": np.array([[ids]])})

    assert "".join(chunk.text for chunk in inbox.chunks) == "ébcde"
    assert [id_ for chunk in inbox.chunks for id_ in chunk.token_ids] == [1, 2, 3, 4, 5]


def test_previewed_reasoning_and_calls_come_once():
    first, second, inbox = ["a", "f", "{}"], ["b", "g", "{}"], Inbox()
    inbox.add_preview(0, "", [1], "Hm", [])
    inbox.add_preview(1, "", [2], "m", [first])
    texts = {"reasoning_output": b"Hmm.", "tool_calls": json.dumps([first, second]).encode()}
    outputs = {name: np.array([[text]], object) for name, text in texts.items()}
    inbox.add_response(outputs | {"text_output": np.array([b""], object), "output_ids": np.array([[[1, 2, 3]]])})

    assert "".join(chunk.reasoning for chunk in inbox.chunks) == "Hmm."
    assert [call.id for chunk in inbox.chunks for call in chunk.tool_calls] == ["a", "b"]
