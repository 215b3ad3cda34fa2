"""The blocking gRPC client."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from typing_extensions import Unpack

from draftline_client import queries
from draftline_client.connection import (
    SECONDS_BETWEEN_PROBES,
    SECONDS_FOR_A_PROBE,
    Attempts,
    Connection,
    encode_inputs,
    read_encoded,
    reported_error,
)
from draftline_client.errors import CancelledError, RequestError, UnavailableError
from draftline_client.generator import Generator
from draftline_client.inputs import Arrays
from draftline_client.messages import read_response
from draftline_client.options import PromptOptions


class Client(Connection, Generator):
    """One connection, which any number of threads may share. `Connection` describes its arguments."""

    def encode(self, prompt: str | None = None, **options: Unpack[PromptOptions]) -> dict[str, Any]:
        """The prompt's `input_ids` and `input_embeds`, to edit and pass on as `generate(**encoded)`."""
        (outputs,) = self._call("encode", encode_inputs(prompt, options), [], self._timeout)
        return read_encoded(outputs)

    def status(self, timeout: float | None = None) -> dict[str, Any]:
        """The model, its sizes, the requests in flight and the engine's counters."""
        return self._query(queries.STATUS, timeout)

    def is_ready(self) -> bool:
        try:
            return bool(self.status(SECONDS_FOR_A_PROBE))
        except RequestError:
            return False

    def wait_until_ready(self, timeout: float = 600) -> None:
        deadline = time.monotonic() + timeout
        while not self.is_ready():
            if time.monotonic() > deadline:
                raise self._not_ready(timeout)
            time.sleep(SECONDS_BETWEEN_PROBES)

    def close(self) -> None:
        self._disconnect()

    def _query(self, query: queries.Query, timeout: float | None = None) -> Any:
        (outputs,) = self._call("orchestrator", query.inputs, [query.output], timeout or self._timeout)
        return query.read(outputs[query.output])

    def _exchange(self, inputs: Arrays, outputs: list[str], request_id: str = "") -> "_Call":
        return self._call(self._model, inputs, outputs, self._timeout, request_id)

    def _call(
        self, model: str, inputs: Arrays, outputs: list[str], timeout: float | None, request_id: str = ""
    ) -> "_Call":
        data, release = self._pack(model, inputs, outputs, request_id)
        return _Call(partial(self._stream_infer, data), Attempts(self.url, timeout, self._retries), release)


class _Call:
    def __init__(self, start: Callable[..., Any], attempts: Attempts, release: Callable[[], None] | None) -> None:
        self._start = start
        self._attempts = attempts
        self._release = release
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._rpc = start(timeout=attempts.seconds_left)

    def __iter__(self) -> Iterator[Arrays]:
        try:
            responses, first = self._first_response()
            yield first
            yield from responses
        finally:
            self.cancel()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            self._rpc.cancel()
            release, self._release = self._release, None
        if release:
            release()

    def _first_response(self) -> tuple[Iterator[Arrays], Arrays]:
        while True:
            responses = self._responses()
            try:
                if (first := next(responses, None)) is None:
                    raise self._attempts.unanswered()
                return responses, first
            except UnavailableError:
                if (pause := self._attempts.next_pause()) is None:
                    raise
            self._cancelled.wait(pause)
            with self._lock:
                if self._cancelled.is_set():
                    raise CancelledError("the request was cancelled")
                self._rpc.cancel()
                self._rpc = self._start(timeout=self._attempts.seconds_left)

    def _responses(self) -> Iterator[Arrays]:
        try:
            for message in self._rpc:
                if message.error_message:
                    # The server ends the stream next, and Triton 2.51 leaks a call whose cancellation meets that end.
                    with suppress(grpc.RpcError):
                        list(self._rpc)
                    raise reported_error(message.error_message)
                yield read_response(message.infer_response)
        except grpc.RpcError as error:
            raise self._attempts.broken(error) from None
