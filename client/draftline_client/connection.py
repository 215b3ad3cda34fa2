"""What the blocking client and the asynchronous one share: everything but the waiting."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from draftline_client.errors import InvalidRequestError, RequestError, UnavailableError, error_for
from draftline_client.inputs import Arrays, prompt_inputs
from draftline_client.messages import build_request, serialise
from draftline_client.options import PromptOptions
from draftline_client.shared_memory import SharedRegions, is_worth_sharing
from draftline_client.tensors import name_in_encode

SECONDS_FOR_A_PROBE, SECONDS_BETWEEN_PROBES = 5, 0.1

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


class Packed(NamedTuple):
    """A request as it goes on the wire."""

    data: bytes
    release: Callable[[], None] | None
    """Gives back its shared memory, and waits for the server to do so."""


class Connection:
    """`timeout` bounds a whole request, in seconds. `retries` is how often a request is sent again when the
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
        self._credentials = credentials
        self._blocking_channel = self._open_channel(grpc)  # It connects on its first call.
        self._regions = None
        if shared_memory:
            self._regions = SharedRegions(service_pb2_grpc.GRPCInferenceServiceStub(self._blocking_channel))
        self._stream_infer = stream_infer(self._blocking_channel)

    def _open_channel(self, api: Any) -> Any:
        """`api` is `grpc` or `grpc.aio`."""
        if self._credentials:
            return api.secure_channel(self.url, self._credentials, _CHANNEL_OPTIONS)
        return api.insecure_channel(self.url, _CHANNEL_OPTIONS)

    def _pack(self, model: str, inputs: Arrays, outputs: list[str], request_id: str = "") -> Packed:
        large = {name: array for name, array in inputs.items() if is_worth_sharing(array)} if self._regions else {}
        small = {name: array for name, array in inputs.items() if name not in large}
        request = build_request(model, small, outputs, request_id)
        for name, value in self._parameters().items():
            request.parameters[name].string_param = value
        release = None
        if self._regions and large:
            release = partial(self._regions.release, self._regions.share(request, large))
        return Packed(serialise(request, small), release)

    def _parameters(self) -> dict[str, str]:
        """Triton's request parameters. A subclass may take them from the caller's context."""
        return {}

    def _disconnect(self) -> None:
        if self._regions:
            self._regions.close()
        self._blocking_channel.close()

    def _not_ready(self, timeout: float) -> UnavailableError:
        return UnavailableError(f"the server at {self.url} was not ready within {timeout:g} s")


class Attempts:
    """One request's deadline and retries, and the errors that an attempt may end in."""

    def __init__(self, url: str, timeout: float | None, retries: int) -> None:
        self._url = url
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._retries_left = retries
        self._pause = _RETRY_PAUSE

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def next_pause(self) -> float | None:
        """Seconds to wait before another attempt, or None if there is to be none."""
        pause, left = self._pause, self.seconds_left
        if not self._retries_left or (left is not None and left <= pause):
            return None
        self._retries_left, self._pause = self._retries_left - 1, min(2 * pause, _LONGEST_RETRY_PAUSE)
        return pause

    def unanswered(self) -> UnavailableError:
        return UnavailableError(f"the server at {self._url} closed the stream without an answer")

    def broken(self, error: grpc.RpcError) -> RequestError:
        status = error.code().name
        where = f"cannot reach a server at {self._url}: " if status == "UNAVAILABLE" else ""
        return error_for(where + (error.details() or status), status)


def stream_infer(channel: Any) -> Callable[..., Any]:
    """A call of its own for each request, so it can be cancelled alone.

    On the wire, a stream of one request is the same as a single request, and gRPC needs nothing to feed the latter.
    """
    return channel.unary_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )


def reported_error(message: str) -> RequestError:
    """The errors that Triton raises itself while it stops reach a stream without their code."""
    is_stopping = any(words in message for words in ("Server is stopping", "Server not ready", "no available versions"))
    return error_for(message, "UNAVAILABLE" if is_stopping else "INTERNAL")


def encode_inputs(prompt: str | None, options: PromptOptions) -> Arrays:
    return {name_in_encode(name): array for name, array in prompt_inputs(prompt, options).items()}


def read_encoded(outputs: Arrays) -> dict[str, Any]:
    return {name: outputs[name][0].copy() for name in _ENCODED if name in outputs}
