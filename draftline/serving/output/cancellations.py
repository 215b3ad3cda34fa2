"""Finds the requests whose callers have left. Triton does not tell: each must be asked about, in a round trip."""

import threading
import time
from collections import OrderedDict

from draftline.serving.output.job import Job
from draftline.serving.protocol.channel import Cancelled

_SECONDS_FOR_ALL = 1.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.01


class CancellationWatcher:
    """Its public methods may be called from any thread."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[Job, None] = OrderedDict()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="cancellations", daemon=True)
        self._thread.start()

    def add(self, job: Job) -> None:
        with self._changed:
            self._jobs[job] = None
            self._changed.notify()

    def remove(self, job: Job) -> None:
        with self._changed:
            self._jobs.pop(job, None)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while count := self._wait_for_jobs():
            time.sleep(min(max(_SECONDS_FOR_ALL / count, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            self._poll_next()

    def _wait_for_jobs(self) -> int:
        """Returns how many there are, or 0 once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            return 0 if self._is_closed else len(self._jobs)

    def _poll_next(self) -> None:
        with self._changed:
            if not self._jobs:
                return
            self._jobs.move_to_end(job := next(iter(self._jobs)))
        if job.channel.is_cancelled():
            job.abort(Cancelled("the request was cancelled"))
