"""The one thread that sends responses.

It shares the GIL with the loop, so it paces itself: first and last tokens go at once, and for the rest it
visits one job at a time, merging all that has piled up since that job's last turn.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from draftline.serving.job import Job
from draftline.serving.protocol.channel import Cancelled

_SECONDS_BETWEEN_CHUNKS = 0.004
_SECONDS_BETWEEN_POLLS = 0.2
"""Of one job, for a cancellation. Each poll is a round trip to the server."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01
_LONGEST_SEARCH = 64


class OutputProcessor:
    def __init__(self, on_over: Callable[[Job], None]) -> None:
        self._on_over = on_over
        self._urgent: SimpleQueue[tuple[Job, BaseException | None] | None] = SimpleQueue()
        self._to_visit: deque[Job] = deque()
        self._to_poll: deque[Job] = deque()
        self._known: set[Job] = set()
        self._next_visit = self._next_poll = 0.0
        self._thread = threading.Thread(target=self._run, name="output-processor", daemon=True)
        self._thread.start()

    def wake(self, job: Job, error: BaseException | None = None) -> None:
        """Serves the job now, and from then on in turn. An error ends it."""
        self._urgent.put((job, error))

    def close(self) -> None:
        """Serves the jobs that were woken before, then stops."""
        self._urgent.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._serve_urgent():
            if not self._known or time.monotonic() < self._next_visit:
                continue
            had_news = self._visit_one()
            if self._known and time.monotonic() >= self._next_poll:
                self._poll_one()
                self._next_poll = self._after(_SECONDS_BETWEEN_POLLS)
            self._next_visit = self._after(_SECONDS_BETWEEN_CHUNKS, 1 if had_news else _LONGEST_SEARCH)

    def _serve_urgent(self) -> bool:
        """Waits for a job until the next visit is due. Returns false once closed."""
        try:
            woken = self._urgent.get(timeout=max(self._next_visit - time.monotonic(), 0) if self._known else None)
        except Empty:
            return True
        if woken:
            self._serve_now(*woken)
        return woken is not None

    def _after(self, seconds_for_all: float, jobs_seen: int = 1) -> float:
        share = jobs_seen / max(len(self._known), jobs_seen)
        return time.monotonic() + min(max(seconds_for_all * share, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _serve_now(self, job: Job, error: BaseException | None) -> None:
        if job.is_over:
            return
        if not self._known:  # A first visit at once would only slow down the job's own start.
            self._next_visit = self._after(_SECONDS_BETWEEN_CHUNKS)
        if job not in self._known:
            self._known.add(job)
            self._to_visit.append(job)
            self._to_poll.append(job)
        self._serve(job, error)

    def _visit_one(self) -> bool:
        """Returns whether it found a job with news."""
        for _ in range(min(len(self._to_visit), _LONGEST_SEARCH)):
            job = self._to_visit[0]
            self._to_visit.rotate(-1)
            if job.has_news:
                self._serve(job)
                return True
        return False

    def _poll_one(self) -> None:
        job = self._to_poll[0]
        self._to_poll.rotate(-1)
        if job.channel.is_cancelled():
            job.abort(Cancelled("the request was cancelled"))

    def _serve(self, job: Job, error: BaseException | None = None) -> None:
        try:
            if error is None:
                job.respond()
            else:
                job.fail(error)
        except Exception as trouble:  # One job's trouble must not stop the thread that serves them all.
            if job.is_over:
                traceback.print_exc()
            else:
                job.abort(trouble)
        if job.is_over:
            self._known.remove(job)
            self._to_visit.remove(job)
            self._to_poll.remove(job)
            self._on_over(job)
