"""Takes up a head that was replaced in its folder. All that may be slow or fail is done off the loop's thread."""

import logging
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from draftline.drafters.heads.head_files import HeadShape, copy_head, require_sound, stamp_of
from draftline.drafters.heads.live_head import ReplaceableHead
from draftline.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_Post = Callable[[Callable[[], None]], None]


class HeadWatcher:
    def __init__(
        self, folder: Path, seconds: float, shape: HeadShape, head: ReplaceableHead, on_replaced: Callable[[], None]
    ) -> None:
        self._folder, self._seconds, self._shape = folder, seconds, shape
        self._head, self._on_replaced, self._judged = head, on_replaced, head.first_stamp()
        self._closed = threading.Event()
        self._verdicts: queue.SimpleQueue[tuple[str | None, float] | None] = queue.SimpleQueue()

    def start(self, post: _Post) -> None:
        """`post` runs a task on the loop's thread."""
        # Only the thread holds it, or a closed engine would keep its device memory until a full collection.
        self._thread = threading.Thread(target=self._watch, args=[post], name="draftline-head", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Once the loop has ended."""
        self._closed.set()
        self._verdicts.put(None)
        self._thread.join()

    def _watch(self, post: _Post) -> None:
        """Files are judged once they have stayed the same from one look to the next, and then never again."""
        stamp = self._judged
        while not self._closed.wait(self._seconds):
            before, stamp = stamp, stamp_of(self._folder)
            if stamp == before != self._judged:
                self._judge(stamp, post)

    def _judge(self, stamp: str, post: _Post) -> None:
        copy = str(self._folder)
        try:
            with tempfile.TemporaryDirectory(prefix="draftline-head-") as copy:
                copy_head(self._folder, Path(copy))
                if stamp_of(self._folder) != stamp:
                    return
                head = Checkpoint(copy)
                self._shape.require_of(head)
                require_sound(head)
                post(lambda: self._replace(copy))
                if not (verdict := self._verdicts.get()):
                    return
        except Exception as error:  # A head's files may hold anything.
            verdict = str(error) or repr(error), 0
        self._judged, (problem, seconds) = stamp, verdict
        if problem:
            problem = problem.replace(copy, str(self._folder))
            log.warning("kept the running head, and not the new one in %s: %s", self._folder, problem)
        else:
            log.info("took up the new head in %s; decoding paused for %.2f s", self._folder, seconds)

    def _replace(self, copy: str) -> None:
        started = time.monotonic()
        if not (problem := self._head.replace(copy)):
            self._on_replaced()
        self._verdicts.put((problem, time.monotonic() - started))
