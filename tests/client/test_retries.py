"""The client against a gRPC server of our own that is always full."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from tritonclient.grpc import service_pb2_grpc

from draftline_client import AsyncClient, CancelledError, Client, InvalidRequestError, UnavailableError
from tests.support.server import wait_for


@pytest.fixture
def full():
    calls = []

    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelStreamInfer(self, requests, context):
            calls.append(next(requests))
            context.abort(grpc.StatusCode.UNAVAILABLE, "full")

    server = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield SimpleNamespace(url=f"127.0.0.1:{port}", calls=calls)
    server.stop(0).wait()


def test_a_request_is_sent_again_as_often_as_asked(full):
    with Client(full.url, retries=2) as client, pytest.raises(UnavailableError, match="full"):
        client.generate("Hi")
    assert len(full.calls) == 3


def test_the_asynchronous_client_does_the_same(full):
    async def ask():
        async with AsyncClient(full.url, retries=2) as client:
            await client.generate("Hi")

    with pytest.raises(UnavailableError, match="full"):
        asyncio.run(ask())
    assert len(full.calls) == 3


def test_the_timeout_covers_all_attempts(full):
    with Client(full.url, retries=6, timeout=0.5) as client, pytest.raises((UnavailableError, CancelledError)):
        client.generate("Hi")
    assert len(full.calls) <= 4  # A fifth could start only after pauses of 0.75 s.


def test_a_cancel_ends_the_attempts(full):
    with Client(full.url, retries=100) as client, ThreadPoolExecutor(1) as pool:
        stream = client.stream("Hi")
        answer = pool.submit(stream.answer)
        wait_for(lambda: len(full.calls) > 1)
        stream.cancel()
        assert answer.result(120).finish_reason is None


def test_a_web_address_is_refused_with_the_right_form():
    with pytest.raises(InvalidRequestError, match="host:port"):
        Client("http://127.0.0.1:8001")
