"""The frontend's end of the link."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NoReturn

from draftline.engine.output import Listener
from draftline.engine.request import Request
from draftline.errors import InvalidRequest, Overloaded
from draftline.serving.link.connection import Connection
from draftline.serving.link.open_requests import OpenRequests
from draftline.serving.monitoring.latencies import Figures

_GONE = "the engine has stopped: its process closed the link"


@dataclass(frozen=True)
class RemoteTicket:
    client: "EngineClient"
    number: int

    def cancel(self) -> None:
        self.client.end(self.number, None)

    def stop(self, sequence_index: int) -> None:
        self.client.end(self.number, sequence_index)


class EngineClient:
    """Takes requests as `Engine` does. Thread-safe; listeners run on a thread of its own."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._events = Connection.to(address)
        self.vocab_size, self.hidden_size, self.max_context = self._events.receive()
        self._listeners: OpenRequests[Listener] = OpenRequests()
        self._numbers = count()
        self._submitters: dict[int, Connection] = {}
        """By thread."""
        self._ordering = threading.Lock()
        self.failure: Exception | None = None
        self._thread = threading.Thread(target=self._deliver, name="engine-client", daemon=True)
        self._thread.start()

    def submit(self, request: Request, listener: Listener) -> RemoteTicket:
        self._listeners.add(number := next(self._numbers), listener, request.num_sequences)
        try:
            if refusal := self._send(number, request):
                raise refusal
        except Exception:
            self._listeners.end(number)
            refusal = None  # Its traceback leads back to this frame, and so to the request.
            raise
        return RemoteTicket(self, number)

    def draft_engine(self) -> NoReturn:
        raise InvalidRequest("use_draft_model is answered by the model orchestrator")

    def end(self, number: int, sequence_index: int | None) -> None:
        if self._listeners.end(number, sequence_index):
            self._order("end", number, sequence_index)

    def report(self, unprepared_requests: int, answers: list[Figures]) -> None:
        """For the orchestrator to publish, which costs a round trip to Triton for each figure."""
        self._order("report", unprepared_requests, answers)

    def close(self) -> None:
        """Fails whatever is still running."""
        self._events.close()
        self._thread.join()
        for connection in list(self._submitters.values()):
            connection.close()

    def _send(self, number: int, request: Request) -> Exception | None:
        if self.failure:
            return Overloaded(_GONE)
        try:
            # Put back only after a whole exchange: half a pickle would spoil the next.
            connection = self._submitters.pop(thread := threading.get_ident(), None) or Connection.to(self._address)
            connection.send((number, request))
            refusal = connection.receive()
        except ConnectionError:
            return Overloaded(_GONE)
        self._submitters[thread] = connection
        return refusal

    def _order(self, *order: object) -> None:
        with self._ordering, suppress(OSError, ValueError):  # A closed link has ended every request.
            self._events.send(order)

    def _deliver(self) -> None:
        for events in self._events:
            for number, event in events:
                if listener := self._listeners.note(number, event):
                    listener(event)
            events = listener = event = None  # Else the last request would stay in memory until the next.
        self.failure = ConnectionError(_GONE)
        for listener in self._listeners.end_all():
            listener(Overloaded(_GONE))
