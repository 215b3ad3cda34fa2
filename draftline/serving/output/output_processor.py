"""The thread that detokenizes and sends responses.

First and last tokens go at once. The rest wait for a tick, and a chunk holds all that has piled up since the one
before. The thread shares the GIL with the loop, so each kind of periodic work has a bound.
"""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from draftline.serving.output.feeds import Feeds
from draftline.serving.output.job import Job
from draftline.serving.protocol.channel import Channel
from draftline.serving.protocol.entries import Values

log = logging.getLogger(__name__)

_TICK, _QUIET_TICK = 0.004, 0.1
_SENDING_PER_TICK = 0.0015
"""Seconds for responses on requests' own calls. Those that miss their turn come first in the next tick."""
_FRAME = 0.014
_SECONDS_PER_PREVIEW_IN_A_FRAME, _SECONDS_PER_PREVIEW = 0.0006, 0.0001
"""Previews are spaced generously up to a display's frame, and beyond it only as a reader needs to keep up."""
_CLOSING_THREADS = 4


class OutputProcessor:
    """Its public methods may be called from any thread."""

    def __init__(self, on_over: Callable[[Job], None], in_flight: Collection[Job], max_feeds: int) -> None:
        """`in_flight` holds each job from its arrival until `on_over` is called for it."""
        self._on_over, self._in_flight = on_over, in_flight
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._feeds = Feeds(max_feeds)
        # The jobs with tokens to read before their end, by the way that the tokens take.
        self._on_own_call: OrderedDict[Job, None] = OrderedDict()
        self._on_a_feed: dict[Job, None] = {}
        self._next_tick = self._next_previews = self._next_chunks = 0.0
        self._closers = ThreadPoolExecutor(_CLOSING_THREADS, "last-response")
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="output-processor", daemon=True)
        self._thread.start()

    def wake(self, job: Job, error: BaseException | None = None) -> None:
        """Serves the job now, and from then on in turn. An error ends it."""
        self._tasks.put(partial(self._serve_now, job, error))

    def open_feed(self, feed_id: bytes, channel: Channel) -> None:
        self._tasks.put(partial(self._feeds.open, feed_id, channel))

    def close_feeds(self) -> None:
        """Their requests go on, each on its own call."""
        self._tasks.put(self._feeds.close_all)

    def close(self) -> None:
        """Serves the jobs that were woken before, then stops."""
        self._tasks.put(partial(setattr, self, "_is_closed", True))
        self._thread.join()
        self._closers.shutdown()

    def _run(self) -> None:
        while not self._is_closed:
            self._do_tasks()
            if (now := time.monotonic()) >= self._next_tick:
                self._tick(now)
            self._feeds.flush()  # The first tokens of a prefill round share a response.

    def _do_tasks(self) -> None:
        """Waits for one until the next tick is due. Then does all that wait: on a slow host a tick is always due."""
        has_periodic_work = self._on_own_call or self._on_a_feed or self._feeds
        with suppress(Empty):
            self._tasks.get(timeout=max(self._next_tick - time.monotonic(), 0) if has_periodic_work else None)()
        for _ in range(self._tasks.qsize()):
            self._tasks.get()()

    def _tick(self, now: float) -> None:
        if now >= self._next_previews:
            self._send_previews(now)
        if now >= self._next_chunks:
            self._send_chunks()
            is_a_minority = len(self._on_own_call) < len(self._on_a_feed)  # It then keeps the crowd's pace.
            self._next_chunks = self._next_previews if is_a_minority else time.monotonic() + _TICK
        self._feeds.close_unused(lambda: {job.feed_id for job in list(self._in_flight)})
        self._next_tick = min(
            now + _QUIET_TICK,
            self._next_chunks if self._on_own_call else math.inf,
            self._next_previews if self._on_a_feed else math.inf,
        )

    def _send_previews(self, now: float) -> None:
        for job in list(self._on_a_feed):
            if job.feed_id not in self._feeds:  # A crowd that loses its feed must take turns.
                del self._on_a_feed[job]
                job.feed_id = b""
                self._on_own_call[job] = None
            elif job.has_news:
                self._serve(job)
        self._feeds.flush()
        count = len(self._on_a_feed)
        generous = min(count * _SECONDS_PER_PREVIEW_IN_A_FRAME, _FRAME)
        self._next_previews = now + max(_TICK, generous, count * _SECONDS_PER_PREVIEW)

    def _send_chunks(self) -> None:
        deadline = time.monotonic() + _SENDING_PER_TICK
        for _ in range(len(self._on_own_call)):
            self._on_own_call.move_to_end(job := next(iter(self._on_own_call)))
            if job.has_news:
                self._serve(job)
                if time.monotonic() >= deadline or not self._tasks.empty():
                    return

    def _serve_now(self, job: Job, error: BaseException | None) -> None:
        if job.is_over:
            return
        self._serve(job, error)
        if job.is_flowing and not job.is_over and job not in self._on_own_call:
            (self._on_a_feed if job.feed_id else self._on_own_call).setdefault(job)
            self._next_tick = min(self._next_tick, time.monotonic() + _TICK)

    def _serve(self, job: Job, error: BaseException | None = None) -> None:
        last = None
        try:
            if error is None:
                last = job.respond(self._feeds)
            else:
                job.fail(error)
        except Exception as trouble:  # One job's trouble must not stop the thread that serves them all.
            if job.is_over:
                log.exception("a request could not be ended")
            else:
                job.abort(trouble)
        if not job.is_over:
            return
        self._on_own_call.pop(job, None)
        self._on_a_feed.pop(job, None)
        if last is None:
            self._on_over(job)
        elif len(self._in_flight) == 1:
            self._close(job, last)
        else:  # A send mostly waits, for Triton and then for the GIL. Nothing else needs to wait with it.
            self._closers.submit(self._close, job, last)

    def _close(self, job: Job, last: Values) -> None:
        try:
            job.send_last(last)
        except Exception:
            log.exception("a last response could not be sent")
        self._on_over(job)
