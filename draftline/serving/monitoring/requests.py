"""Counts and logs each request, in the gateway and in the models.

prometheus_client keeps the counts in files that the launcher reads. So a count costs no call to Triton, and outlives
the process that made it.
"""

import logging
import random
import string
import time
from collections import deque
from contextvars import ContextVar
from typing import Literal, get_args
from urllib.parse import quote

from prometheus_client import Counter, Histogram

from draftline.errors import DraftlineError
from draftline.logs import access_log
from draftline_client import RequestError

Outcome = Literal["answered", "refused", "overloaded", "cancelled", "server_fault"]
Layer = Literal["gateway", "triton", "stage"]

ON_BEHALF_OF = "on_behalf_of"
"""A Triton request parameter. It marks an inner call, and holds the id of the request that the call serves."""
_LONGEST_ID = 128

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_REQUESTS = Counter(
    "draftline_requests_total", "Requests that have ended", ["layer", "route", "outcome"], registry=None
)
_DURATIONS = Histogram(
    "draftline_request_seconds",
    "From an answered request's arrival to its last response",
    ["layer", "route"],
    buckets=_SECONDS,
    registry=None,
)
_QUEUE_TIMES = Histogram(
    "draftline_queue_seconds",
    "From an answered request's arrival in the orchestrator to its first round",
    buckets=_SECONDS,
    registry=None,
)
_ids = random.Random()  # `secrets` would give up the GIL for each id.


class RouteCounts:
    """They start at 0, or `increase` would miss a route's first fault."""

    def __init__(self, layer: Layer, route: str, is_batched: bool = False) -> None:
        """With `is_batched`, answers wait for `publish`. Alone, with cold caches, each costs several times more."""
        self.labels = {"layer": layer, "route": route}
        self._outcomes = {outcome: _REQUESTS.labels(layer, route, outcome) for outcome in get_args(Outcome)}
        self._durations = _DURATIONS.labels(layer, route)
        self._is_batched = is_batched
        self._answers: deque[tuple[float | None, float | None]] = deque()

    def count_failure(self, outcome: Outcome) -> None:
        self._outcomes[outcome].inc()

    def count_answer(self, seconds: float | None, queue_seconds: float | None) -> None:
        """An inner call gives no `seconds`, and so adds only its time in the queue."""
        if self._is_batched:
            self._answers.append((seconds, queue_seconds))
        else:
            self._publish_answer(seconds, queue_seconds)

    def publish(self) -> None:
        for _ in range(len(self._answers)):
            self._publish_answer(*self._answers.popleft())

    def _publish_answer(self, seconds: float | None, queue_seconds: float | None) -> None:
        if queue_seconds is not None:
            _QUEUE_TIMES.observe(queue_seconds)
        if seconds is not None:
            self._durations.observe(seconds)
            self._outcomes["answered"].inc()


class RequestRecord:
    """One request, from its arrival to its outcome. It holds nothing of the request's content."""

    def __init__(self, route: RouteCounts, given_id: str | bytes, is_inner: bool = False) -> None:
        """An inner call is logged, but not counted."""
        self._given_id = given_id or _ids.getrandbits(64)
        self.figures: dict[str, float] = {}
        """More fields for its line in the log."""
        self.is_housekeeping = False
        """Probes and the like show only if they meet a server fault."""
        self._route, self._is_inner = route, is_inner
        self._arrival = time.monotonic()
        self._has_ended = False

    @property
    def id(self) -> str:
        given = self._given_id
        return f"{given:016x}" if isinstance(given, int) else _harmless(given)

    def end(self, outcome: Outcome, error: BaseException | None = None) -> None:
        """The first outcome stands."""
        has_ended, self._has_ended = self._has_ended, True
        if has_ended or (self.is_housekeeping and outcome != "server_fault"):
            return
        seconds = time.monotonic() - self._arrival
        if outcome == "answered":
            self._route.count_answer(None if self._is_inner else seconds, self.figures.get("queue_seconds"))
        elif not self._is_inner:
            self._route.count_failure(outcome)
        if outcome == "server_fault" or access_log.isEnabledFor(logging.INFO):
            self._log(outcome, seconds, error)

    def _log(self, outcome: Outcome, seconds: float, error: BaseException | None) -> None:
        fields: dict[str, object] = {"request_id": self.id, **self._route.labels, "outcome": outcome}
        fields |= {name: round(value, 4) for name, value in {"seconds": seconds, **self.figures}.items()}
        if self._is_inner:
            fields["inner"] = True
        may_quote_the_prompt = outcome == "refused"
        if error and (not may_quote_the_prompt or access_log.isEnabledFor(logging.DEBUG)):
            fields["reason"] = str(error) or type(error).__name__
        if outcome == "server_fault":
            access_log.error("request", extra=fields, exc_info=None if _names_its_cause(error) else error)
        else:
            access_log.info("request", extra=fields)


current_request: ContextVar[RequestRecord | None] = ContextVar("current_request", default=None)


def inner_call_parameters() -> dict[str, str]:
    return {ON_BEHALF_OF: record.id} if (record := current_request.get()) else {}


def _harmless(given_id: str | bytes) -> str:
    """Printable ASCII without spaces can go into any log line or header. The rest is escaped as in a URL."""
    return quote(given_id[:_LONGEST_ID], safe=string.punctuation)[:_LONGEST_ID]


def _names_its_cause(error: BaseException | None) -> bool:
    """It is worded for the operator, or comes from another process, which has logged the traceback."""
    return isinstance(error, DraftlineError | RequestError) and error.__cause__ is None
