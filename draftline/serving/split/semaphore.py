"""Orders two processes' GPU work without either host waiting, so that a BLS hop overlaps that work."""

import torch

from draftline.rounds.stream import Stream

COUNTER_BYTES = 256
"""Of the shared buffer, for each semaphore."""


class GpuSemaphore:
    """Each side counts the turns that it has finished, in memory that both map, and its stream waits for the
    other's count. Unlike a CUDA event, a count can be waited for before the work that raises it is queued.

    On a CPU a call is done when it returns, and there is nothing to order.
    """

    def __init__(self, counters: torch.Tensor, is_caller: bool) -> None:
        """`counters` start as zeros."""
        self._stream = Stream(counters.device) if counters.is_cuda else None
        addresses = [counters.data_ptr() + offset for offset in (0, COUNTER_BYTES // 2)]
        self._ours, self._theirs = addresses if is_caller else reversed(addresses)
        self._signalled = self._awaited = 0

    def signal(self) -> None:
        self._signalled += 1
        if self._stream:
            self._stream.write_word(self._ours, self._signalled)

    def wait(self) -> None:
        self._awaited += 1
        if self._stream:
            self._stream.await_word(self._theirs, self._awaited)
