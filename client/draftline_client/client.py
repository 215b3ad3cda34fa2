"""The gRPC client."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Unpack

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from draftline_client.errors import CancelledError, InvalidRequestError, RequestError, UnavailableError, error_for
from draftline_client.generator import Generator
from draftline_client.inputs import Arrays, prompt_inputs
from draftline_client.messages import build_request, read_response
from draftline_client.options import PromptOptions
from draftline_client.shared_memory import SharedRegions, is_worth_sharing
from draftline_client.tensors import name_in_encode

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, long after a restarted server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_RETRY_PAUSE, _LONGEST_RETRY_PAUSE = 0.05, 30
_ENCODED = ("input_ids", "input_embeds", "position_ids", "layer_embeds")


class Client(Generator):
    """One connection, which any number of threads may share.

    `timeout` bounds a whole request, in seconds. `retries` is how often a request is sent again when the
    server is unavailable before its first chunk. `credentials` turns TLS on.
    """

    def __init__(
        self,
        url: str = "127.0.0.1:8001",
        *,
        model: str = "orchestrator",
        timeout: float | None = None,
        retries: int = 0,
        shared_memory: bool = False,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        if url.lower().startswith(("http://", "https://", "grpc://")):
            raise InvalidRequestError(f"url must be the gRPC port as host:port, such as 127.0.0.1:8001; got {url!r}")
        self.url = url
        self._model = model
        self._timeout = timeout
        self._retries = retries
        self._channel = (
            grpc.secure_channel(url, credentials, _CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(url, _CHANNEL_OPTIONS)
        )
        self._service = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        # A call of its own for each request, so it can be cancelled alone. On the wire, a stream of one
        # request is the same as a single request, and gRPC needs no thread to feed the latter.
        self._stream_infer = self._channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
        self._regions = SharedRegions(self._service) if shared_memory else None

    def encode(self, prompt: str | None = None, **options: Unpack[PromptOptions]) -> dict[str, Any]:
        """The prompt's `input_ids` and `input_embeds`, to edit and pass on as `generate(**encoded)`."""
        inputs = {name_in_encode(name): array for name, array in prompt_inputs(prompt, options).items()}
        (outputs,) = self._call("encode", inputs, [], self._timeout)
        return {name: outputs[name][0].copy() for name in _ENCODED if name in outputs}

    def status(self, timeout: float | None = None) -> dict[str, Any]:
        """The model, its sizes, the requests in flight and the engine's counters."""
        inputs = {"return_status": np.ones((1, 1), dtype=bool)}
        (outputs,) = self._call("orchestrator", inputs, ["status"], timeout or self._timeout)
        return json.loads(outputs["status"].item())

    def is_ready(self) -> bool:
        try:
            return bool(self.status(timeout=5))
        except RequestError:
            return False

    def wait_until_ready(self, timeout: float = 600) -> None:
        deadline = time.monotonic() + timeout
        while not self.is_ready():
            if time.monotonic() > deadline:
                raise UnavailableError(f"the server at {self.url} was not ready within {timeout:g} s")
            time.sleep(0.1)

    def close(self) -> None:
        if self._regions:
            self._regions.close()
        self._channel.close()

    def _exchange(self, inputs: Arrays, outputs: list[str]) -> "_Call":
        return self._call(self._model, inputs, outputs, self._timeout)

    def _call(self, model: str, inputs: Arrays, outputs: list[str], timeout: float | None) -> "_Call":
        large = {name: array for name, array in inputs.items() if self._regions and is_worth_sharing(array)}
        request = build_request(model, {name: inputs[name] for name in inputs.keys() - large}, outputs)
        release = None
        if self._regions and large:
            release = partial(self._regions.release, self._regions.share(request, large))
        return _Call(partial(self._stream_infer, request), self.url, timeout, self._retries, release)


class _Call:
    def __init__(
        self,
        start: Callable[..., Any],
        url: str,
        timeout: float | None,
        retries: int,
        release: Callable[[], None] | None,
    ) -> None:
        self._start = start
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._url = url
        self._retries = retries
        self._release = release
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._rpc = start(timeout=timeout)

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
        attempt, pause = 0, _RETRY_PAUSE
        while True:
            responses = self._responses()
            try:
                if (first := next(responses, None)) is None:
                    raise UnavailableError(f"the server at {self._url} closed the stream without an answer")
                return responses, first
            except UnavailableError:
                if attempt == self._retries or ((left := self._seconds_left()) is not None and left <= pause):
                    raise
            self._cancelled.wait(pause)
            attempt, pause = attempt + 1, min(2 * pause, _LONGEST_RETRY_PAUSE)
            with self._lock:
                if self._cancelled.is_set():
                    raise CancelledError("the request was cancelled")
                self._rpc.cancel()
                self._rpc = self._start(timeout=self._seconds_left())

    def _seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def _responses(self) -> Iterator[Arrays]:
        try:
            for message in self._rpc:
                if message.error_message:
                    # The server ends the stream next, and Triton 2.51 leaks a call whose cancellation meets that end.
                    with suppress(grpc.RpcError):
                        list(self._rpc)
                    raise error_for(message.error_message, _status_of(message.error_message))
                yield read_response(message.infer_response)
        except grpc.RpcError as error:
            status = error.code().name
            where = f"cannot reach a server at {self._url}: " if status == "UNAVAILABLE" else ""
            raise error_for(where + error.details(), status) from None


def _status_of(message: str) -> str:
    """For the errors that Triton raises itself while it stops, which reach a stream without their code."""
    is_stopping = any(words in message for words in ("Server is stopping", "Server not ready", "no available versions"))
    return "UNAVAILABLE" if is_stopping else "INTERNAL"
