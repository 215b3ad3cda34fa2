"""The loop on a thread of its own, and the door to it."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from weakref import WeakSet

from draftline.config import Settings
from draftline.engine.assembly import Parts, assemble
from draftline.engine.beams import BeamSearch
from draftline.engine.output import EngineStats, Listener, Update
from draftline.engine.placement import Colocated, Placement, draft_model_settings
from draftline.engine.request import Request
from draftline.engine.sequence import Sequence
from draftline.errors import InvalidRequest, Overloaded
from draftline.prompts.text.tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

_SECONDS_BEFORE_REST = 0.05
"""Long enough for a client's next request to come."""


class Ticket:
    """A submitted request. What is cancelled or stopped gets no further update."""

    def __init__(self, engine: "Engine", listener: Listener) -> None:
        self._engine, self._listener = engine, listener
        # They point back here. A cycle would keep their prompts until a full collection.
        self._sequences: WeakSet[Sequence] = WeakSet()
        self._is_open = True

    def cancel(self) -> None:
        self._is_open = False
        self._engine._post(partial(self._finish, None))

    def stop(self, sequence_index: int) -> None:
        self._engine._post(partial(self._finish, sequence_index))

    def _start(self, sequence: Sequence) -> None:
        if self._is_open:
            self._sequences.add(sequence)
            self._engine.parts.loop.scheduler.add(sequence)

    def _deliver(self, update: Update | Exception) -> None:
        if not self._is_open:
            return
        if isinstance(update, Exception):
            self.cancel()
        try:
            self._listener(update)
        except Exception:
            log.exception("a listener failed; its request is cancelled")
            self.cancel()

    def _finish(self, index: int | None) -> None:
        for sequence in self._sequences:
            if index in (None, sequence.index):
                self._engine.parts.loop.scheduler.finish(sequence)


class Engine:
    """Thread-safe."""

    def __init__(
        self, settings: Settings, placement: Placement | None = None, tokenizer: ChatTokenizer | None = None
    ) -> None:
        self.settings, self.tokenizer = settings, tokenizer or ChatTokenizer(settings)
        self.failure: Exception | None = None
        """Why the loop ended, once it has."""
        self._placement = placement or Colocated(settings)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock, self._draft_lock = threading.Lock(), threading.Lock()
        self._arriving: dict[Ticket, int] = {}
        self._draft_engine: Engine | None = None
        self._turn_started = math.inf
        assembled: Future[Parts] = Future()
        self._thread = threading.Thread(target=self._run, args=[assembled], name="draftline-loop", daemon=True)
        self._thread.start()
        self.parts = assembled.result()
        self.vocab_size, self.hidden_size = self.parts.state.config.vocab_size, self.parts.state.config.hidden_size
        self.max_context = self.parts.max_context
        if self.parts.head_watcher:
            self.parts.head_watcher.start(self._post)

    @property
    def turn_seconds(self) -> float:
        """How long the loop has been at its present turn; 0 while it rests."""
        return max(0, time.monotonic() - self._turn_started)

    def submit(self, request: Request, listener: Listener) -> Ticket:
        ticket = Ticket(self, listener)
        sequences = self.parts.input_processor.sequences(request, ticket._deliver)
        depth = self.settings.limits.max_queue_depth
        with self._lock:
            if self.failure:
                raise Overloaded(f"the engine has stopped: {self.failure}")
            if len(self.parts.loop.scheduler.waiting) + sum(self._arriving.values()) >= depth:
                raise Overloaded(f"the queue is full: {depth} sequences are waiting (limits.max_queue_depth)")
            self._arriving[ticket] = len(sequences)
            self._post(partial(self._enqueue, ticket, sequences))
        return ticket

    def stats(self) -> EngineStats:
        return self.parts.loop.stats()

    def draft_engine(self) -> "Engine":
        """Plain decoding by the draft model alone, on the weights that are already loaded."""
        if self.parts.choice.kind != "model":
            raise InvalidRequest(
                f"there is no draft model to serve: the drafter is {self.parts.choice.kind!r}; "
                "start the server with --draft ID_OR_DIR"
            )
        with self._draft_lock:
            if self._draft_engine is None:
                settings = draft_model_settings(self.settings)
                self._draft_engine = Engine(settings, self._placement.of_draft_model(), self.tokenizer)
            return self._draft_engine

    def close(self) -> None:
        """Fails whatever is still running."""
        if self._draft_engine:
            self._draft_engine.close()
        self._post(partial(self._fail, Overloaded("the engine is shutting down")))
        self._thread.join()
        if self.parts.head_watcher:
            self.parts.head_watcher.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, task: Callable[[], None]) -> None:
        self._inbox.put(task)

    def _enqueue(self, ticket: Ticket, sequences: list[Sequence]) -> None:
        with self._lock:
            del self._arriving[ticket]
        for sequence in sequences:
            if sequence.request.beam_width > 1:
                BeamSearch(sequence, ticket._start).ask()
            else:
                ticket._start(sequence)

    def _run(self, assembled: Future[Parts]) -> None:
        try:
            parts = assemble(self.settings, self._placement, self.tokenizer)
        except Exception as error:
            assembled.set_exception(error)
            return
        assembled.set_result(parts)
        try:
            while not self.failure:
                self._turn_started = time.monotonic()
                if not (self._inbox.empty() and parts.loop.step()):
                    self._next_task()()
        except Exception as error:
            log.exception("the decoding loop failed")
            self._fail(error)
        self._placement.rest()

    def _next_task(self) -> Callable[[], None]:
        with suppress(queue.Empty):
            return self._inbox.get(timeout=_SECONDS_BEFORE_REST)
        self._placement.rest()
        self._turn_started = math.inf
        return self._inbox.get()

    def _fail(self, error: Exception) -> None:
        scheduler = self.parts.loop.scheduler
        with self._lock:
            self.failure = error
            listeners = [ticket._deliver for ticket in self._arriving]
        for listener in listeners + [sequence.listener for sequence in [*scheduler.running, *scheduler.waiting]]:
            listener(error)
