"""Gives a model's free heap back to the system when the model comes to rest.

glibc keeps what a burst of requests has freed, and each burst leaves the heap a little more scattered.
"""

import ctypes
import threading
import time

_QUIET_SECONDS = 2.0
_QUIET_SHARE_OF_A_CORE = 0.05
_M_ARENA_MAX = -8

SECONDS_TO_REST = 2 * _QUIET_SECONDS + 0.5
"""A process that has had no work for this long has been trimmed."""


class HeapTrimmer:
    """Make it before the process starts threads. It does nothing without glibc."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._was_called = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heap", daemon=True)
        if hasattr(self._libc, "malloc_trim"):
            # Each further arena would rise to a peak of its own, and a trim reaches only the first one's top.
            self._libc.mallopt(_M_ARENA_MAX, 1)
            self._thread.start()

    def note_call(self) -> None:
        """Puts the trim off: the next request would only have to fetch those pages again."""
        self._was_called = True

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        has_worked, cpu_seconds = False, time.process_time()
        while not self._stopping.wait(_QUIET_SECONDS):
            # Work may go on long after the call that brought it.
            is_busy = time.process_time() - cpu_seconds > _QUIET_SECONDS * _QUIET_SHARE_OF_A_CORE
            if self._was_called or is_busy:
                has_worked, self._was_called = True, False
            elif has_worked:
                self._libc.malloc_trim(0)
                has_worked = False
            cpu_seconds = time.process_time()
