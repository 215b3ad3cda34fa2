"""The engine's end of the link.

A frontend's first connection carries updates one way and stops the other. Each further one carries the submissions
of one of its threads, so a large prompt or a slow guide holds up no other.
"""

import logging
import socket
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue

from draftline.engine.engine import Engine, Ticket
from draftline.engine.output import Update
from draftline.engine.request import Request
from draftline.errors import DraftlineError
from draftline.serving.link.connection import Connection
from draftline.serving.link.open_requests import OpenRequests
from draftline.serving.monitoring.latencies import Latencies

log = logging.getLogger(__name__)

Event = tuple[int, Update | Exception]


class EngineServer:
    """Serves one frontend."""

    def __init__(self, engine: Engine, address: str) -> None:
        self.unprepared_requests = 0
        """The frontend's, as it last said."""
        self.latencies = Latencies()
        self._engine = engine
        self._tickets: OpenRequests[Future[Ticket]] = OpenRequests()
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._connections: list[Connection] = []
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._acceptor = _start(self._accept)

    @property
    def requests_in_flight(self) -> int:
        return len(self._tickets) + self.unprepared_requests

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for connection in self._connections:
            connection.close()

    def _accept(self) -> None:
        while True:
            try:
                connection = Connection(self._listener.accept()[0])
            except PermissionError as error:
                log.warning("a connection was refused: %s", error)
                continue
            except OSError:
                return
            if self._connections:
                _start(partial(self._take_submissions, connection))
            else:
                _start(partial(self._send_events, connection))
                _start(partial(self._take_orders, connection))
            self._connections.append(connection)

    def _take_submissions(self, connection: Connection) -> None:
        with suppress(OSError, ValueError), closing(connection):
            while True:  # No variable keeps the last prompt.
                connection.send(self._submit(*connection.receive()))

    def _submit(self, number: int, request: Request) -> Exception | None:
        # The engine may report on a request before `submit` has returned its ticket.
        self._tickets.add(number, ticket := Future[Ticket](), request.num_sequences)
        put = self._events.put
        try:
            ticket.set_result(self._engine.submit(request, lambda event: put((number, event))))
        except Exception as error:
            self._tickets.end(number)
            return _portable(error)
        return None

    def _send_events(self, connection: Connection) -> None:
        """It wakes when the loop gives up the GIL, so a turn's updates share a message."""
        engine = self._engine
        with suppress(OSError, ValueError), closing(connection):
            connection.send((engine.vocab_size, engine.hidden_size, engine.max_context))
            while True:
                events = [self._events.get(), *(self._events.get() for _ in range(self._events.qsize()))]
                if None in events:
                    return
                connection.send([self._noted(*event) for event in events if event])

    def _noted(self, number: int, event: Update | Exception) -> Event:
        self._tickets.note(number, event)
        return number, _portable(event) if isinstance(event, Exception) else event

    def _take_orders(self, connection: Connection) -> None:
        for order, *arguments in connection:
            if order == "report":
                self.unprepared_requests, answers = arguments
                self.latencies.add(answers)
            elif ticket := self._tickets.end(*arguments):
                ticket.add_done_callback(partial(_stop, arguments[1]))
        self._events.put(None)
        self.unprepared_requests = 0
        for ticket in self._tickets.end_all():
            ticket.add_done_callback(partial(_stop, None))


def _stop(sequence_index: int | None, ticket: Future[Ticket]) -> None:
    if sequence_index is None:
        ticket.result().cancel()
    else:
        ticket.result().stop(sequence_index)


def _portable(error: Exception) -> Exception:
    """Another library's error may not survive a pickle, and no traceback does."""
    if isinstance(error, DraftlineError):
        return error
    portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.add_note("".join(traceback.format_exception(error)))
    return portable


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="engine-server", daemon=True)
    thread.start()
    return thread
