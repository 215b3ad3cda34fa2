"""The threads that prepare requests."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from draftline.serving.protocol.entries import Entry
from draftline_client.tensors import FUSING, IMAGES, INPUTS

QUICK_THREADS = 6
LONG_TEXT_BYTES = 2**16
"""About 16,000 tokens, which take some tens of milliseconds."""
_LARGE_ARRAY_BYTES = 2**26
_PICTURES = frozenset(tensor.name for tensor in IMAGES)
_MAY_WAIT = {"guided_decoding_guide_type", "tools", "use_draft_model", "lora"}
_SLOW = _PICTURES | {tensor.name for tensor in FUSING} | _MAY_WAIT
_SCALARS = frozenset(name for name, tensor in INPUTS.items() if tensor.dims == "1" and tensor.datatype != "BYTES")
_NOT_WEIGHED = _PICTURES | _SCALARS


class Lanes:
    """A pool for each kind of request, so that short text waits behind nobody's pictures, guides or long text."""

    def __init__(self, quick_threads: int = QUICK_THREADS) -> None:
        self._quick = ThreadPoolExecutor(quick_threads, "prompt")
        self._slow = ThreadPoolExecutor(4, "slow-prompt")
        # Few, since a tokenizer takes about 80 bytes of memory for each byte of text.
        self._bulky = ThreadPoolExecutor(2, "bulky-prompt")

    def of(self, entries: Sequence[Entry]) -> ThreadPoolExecutor:
        if _is_bulky(entries):
            return self._bulky
        return self._quick if _SLOW.isdisjoint(entries[0]) else self._slow

    def close(self, cancel_waiting: bool) -> None:
        for pool in (self._quick, self._slow, self._bulky):
            pool.shutdown(cancel_futures=cancel_waiting)


def _is_bulky(entries: Sequence[Entry]) -> bool:
    """An id or a word costs about as much as a byte of text."""
    values = [entry[name] for name in entries[0].keys() - _NOT_WEIGHED for entry in entries]
    return (
        sum(value.nbytes for value in values) > _LARGE_ARRAY_BYTES
        or sum(value.size for value in values if value.dtype in (np.int32, object)) > LONG_TEXT_BYTES
        or sum(len(text) for value in values if value.dtype == object for text in value) > LONG_TEXT_BYTES
    )
