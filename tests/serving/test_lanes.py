import threading

import numpy as np
import pytest

from draftline.serving.lanes import Lanes
from draftline.serving.protocol.entries import Entry, strings

SHORT = Entry(text_input=strings("Hello"), max_tokens=np.ones(1, np.int32))
PICTURE = SHORT | {"image": strings(b"x" * 2**20)}
BULKY = {
    "text": [Entry(text_input=strings("a" * 2**20))],
    "batch": [Entry(text_input=strings("a" * 2**15))] * 8,
    "tools": [SHORT | {"tools": strings("a" * 2**20)}],
    "words": [SHORT | {"stop_words": strings(*[""] * 2**17)}],
    "ids": [SHORT | {"logit_bias_ids": np.zeros(2**17, np.int32)}],
    "rows": [Entry(input_embeds=np.zeros((2**13, 2**12), np.float32))],
}


@pytest.mark.parametrize(
    ("ahead", "passing"),
    [
        *(pytest.param(entries, [SHORT, PICTURE], id=name) for name, entries in BULKY.items()),
        pytest.param([PICTURE], [SHORT], id="pictures"),
    ],
)
def test_cheaper_requests_pass_any_number_of_costly_ones(ahead, passing):
    lanes, release = Lanes(), threading.Event()
    try:
        stuck = [lanes.of(ahead).submit(release.wait) for _ in range(20)]
        assert all(lanes.of([entry]).submit(lambda: True).result(timeout=60) for entry in passing)
        assert not any(future.done() for future in stuck)
    finally:
        release.set()
        lanes.close(cancel_waiting=True)
