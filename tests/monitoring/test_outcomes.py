"""Each outcome, by each way in, lands in one counter and in the log under its id."""

import asyncio
import re
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from draftline_client import AsyncClient, InvalidRequestError, RequestError, UnavailableError
from tests.support.server import tensors, wait_for
from tests.support.tiny_vision import image_file, image_part, picture

SECRET = "The combination is 4711"
PHOTO = image_file(picture(40, 30))
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SAMPLE = re.compile(r'draftline_requests_total\{layer="(.*)",outcome="(.*)",route="(.*)"\}')


def counts(server):
    """Once the counters agree with the access log. The orchestrator publishes its answers a moment later."""

    def agreed():
        counted = {match.groups(): value for name, value in server.metrics().items() if (match := SAMPLE.match(name))}
        lines = [line for line in server.records(message="request") if "inner" not in line]
        return (
            Counter(counted) == Counter((line["layer"], line["outcome"], line["route"]) for line in lines) and counted
        )

    return wait_for(agreed, 30)


@contextmanager
def shows(server, request_id, layer, route, outcome):
    """No other counter may move."""
    before = counts(server)
    yield
    (record,) = wait_for(lambda: server.records(request_id=request_id, layer=layer, route=route), 30)
    assert record["outcome"] == outcome and "inner" not in record
    assert record["level"] == ("ERROR" if outcome == "server_fault" else "INFO")
    changes = {labels: value - before[labels] for labels, value in counts(server).items() if value != before[labels]}
    assert changes == {(layer, outcome, route): 1}
    assert SECRET not in server.log


@contextmanager
def full(server):
    """One request runs and one waits."""
    ended = len(server.records(request_id="filler"))
    with ExitStack() as streams:
        for waiting in range(2):
            streams.enter_context(server.client.stream("Hi", request_id="filler", **ENDLESS))
            wait_for(lambda n=waiting: ((now := server.client.status())["running"], now["waiting"]) == (1, n))
        yield
    wait_for(lambda: len(server.records(request_id="filler")) == ended + 2)


def chat(*parts, **options):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": SECRET}, *parts]}], **options}


def with_photo(**options):
    return chat(image_part(PHOTO), max_tokens=2, **options)


def post(http, route, request_id, body):
    response = http.post(route, json=body, headers={"x-request-id": request_id})
    assert response.headers["x-request-id"] == request_id
    return response


def test_grpc_answered(server):
    with shows(server, "grpc-0", "triton", "orchestrator", "answered"):  # Its batch takes any inner calls' along.
        server.client.generate(SECRET, max_tokens=1, request_id="grpc-0")
    before = server.metrics()
    with shows(server, "grpc-1", "triton", "orchestrator", "answered"):
        answer = server.client.generate(SECRET, max_tokens=5, ignore_eos=True, request_id="grpc-1")
    (record,), after = server.records(request_id="grpc-1"), server.metrics()
    assert (record["prompt_tokens"], record["generated_tokens"]) == (answer.prompt_tokens, 5)
    assert 0 < record["queue_seconds"] < record["seconds"]
    for name, field in (
        ('draftline_request_seconds_sum{layer="triton",route="orchestrator"}', "seconds"),
        ("draftline_queue_seconds_sum", "queue_seconds"),
    ):
        assert after[name] - before[name] == pytest.approx(record[field], abs=1e-4)


def test_grpc_refused(server):
    with shows(server, "grpc-2", "triton", "orchestrator", "refused"), pytest.raises(InvalidRequestError, match=SECRET):
        server.client.generate(messages=[{"role": SECRET, "content": "Hi"}], request_id="grpc-2")


def test_grpc_overloaded(server):
    with full(server), shows(server, "grpc-3", "triton", "orchestrator", "overloaded"), pytest.raises(UnavailableError):
        server.client.generate(SECRET, request_id="grpc-3")
    assert "limits.max_queue_depth" in server.records(request_id="grpc-3")[0]["reason"]


def test_grpc_cancelled(server):
    with (
        shows(server, "grpc-4", "triton", "orchestrator", "cancelled"),
        server.client.stream(SECRET, request_id="grpc-4", **ENDLESS) as stream,
    ):
        next(stream)


def test_grpc_server_fault(server):
    server.broken.touch()
    with (
        shows(server, "grpc-5", "triton", "orchestrator", "server_fault"),
        pytest.raises(RequestError, match=r"(?s)the projector broke.*\(request grpc-5\)$"),
    ):
        server.client.generate(SECRET, images=[PHOTO], request_id="grpc-5")
    (origin,) = server.records(request_id="grpc-5", process="projector")
    assert origin["inner"] and 'projector.py", line' in origin["traceback"]


def test_a_unary_front_counts_in_place_of_the_orchestrator(server):
    front = "orchestrator_unary"
    with shows(server, "unary-1", "triton", front, "answered"):
        server.infer(front, "unary-1", text_input=SECRET, max_tokens=2)
    with shows(server, "unary-2", "triton", front, "refused"), pytest.raises(InferenceServerException):
        server.infer(front, "unary-2", text_input=SECRET, temperature=-1)
    with shows(server, "unary-3", "triton", front, "cancelled"), triton.InferenceServerClient(server.url) as client:
        inputs = tensors(front, {"text_input": SECRET, "max_tokens": 2000, "end_id": -1})
        call = client.async_infer(front, inputs, lambda result, error: None, request_id="unary-3")
        wait_for(lambda: server.client.status()["running"])
        call.cancel()
    assert [record["outcome"] for record in server.records(request_id="unary-2", inner=True)] == ["refused"]


def test_an_ensemble_that_fails_counts_at_the_step_that_did(server):
    with shows(server, "steps", "stage", "preprocessing", "refused"), pytest.raises(InferenceServerException):
        server.stream("ensemble", "steps", text_input=SECRET, image=b"no picture")


def test_probes_and_feeds_are_no_requests(server):
    async def stream():
        async with AsyncClient(server.url) as client:
            await client.status()
            await (await client.stream(SECRET, max_tokens=2, request_id="fed")).answer()

    before = sum(counts(server).values())
    asyncio.run(stream())
    wait_for(lambda: [record for record in server.records() if record.get("request_id", "").startswith("fed.")])
    assert sum(counts(server).values()) == before + 1


@pytest.mark.parametrize("stream", [False, True])
def test_gateway_answered(server, http, stream):
    with shows(server, f"http-{stream}", "gateway", CHAT, "answered"):
        assert post(http, CHAT, f"http-{stream}", with_photo(stream=stream)).status_code == 200
    followed = {"gateway", "frontend", "vision_encoder", "projector"}
    wait_for(lambda: {record["process"] for record in server.records(request_id=f"http-{stream}")} == followed, 30)


@pytest.mark.parametrize(
    ("path", "route", "body", "status"),
    [
        (CHAT, CHAT, {"messages": SECRET}, 400),
        (COMPLETIONS, COMPLETIONS, {"prompt": SECRET * 1000}, 400),
        ("/v1/responses", "/v1/responses", {"input": SECRET, "model": SECRET}, 404),
        ("/v1/messages", "/v1/messages", {}, 400),
        ("/tokenize", "/tokenize", {}, 400),
        ("/v1/models/some/name", "/v1/models/{name}", {}, 405),
        ("/no/such/path", "other", {}, 404),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gateway_refused(server, http, path, route, body, status):
    with shows(server, f"refused-{path}", "gateway", route, "refused"):
        assert post(http, path, f"refused-{path}", body).status_code == status
    assert server.records(request_id=f"refused-{path}", process="gateway")[0]["status"] == status


def test_gateway_overloaded_by_the_engine(server, http):
    with full(server), shows(server, "http-3", "gateway", CHAT, "overloaded"):
        assert post(http, CHAT, "http-3", chat()).status_code == 503
    assert server.records(request_id="http-3", process="frontend", outcome="overloaded")


def send_raw(server, request_id, body, length=None):
    connection = socket.create_connection(("127.0.0.1", server.openai_port))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: test\r\nx-request-id: {request_id}\r\n"
    connection.sendall(f"{head}content-length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def test_gateway_overloaded_by_itself(server, http):
    with ExitStack() as connections:
        for waiting in range(2):
            connections.enter_context(send_raw(server, "crowd", '{"prompt":"Hi","max_tokens":2000,"ignore_eos":true}'))
            wait_for(lambda n=waiting: ((now := server.client.status())["running"], now["waiting"]) == (1, n))
        with shows(server, "http-4", "gateway", CHAT, "overloaded"):
            assert post(http, CHAT, "http-4", chat()).status_code == 503
    wait_for(lambda: len(server.records(request_id="crowd", process="gateway", outcome="cancelled")) == 2, 30)
    assert not server.records(request_id="http-4", process="frontend")


def test_gateway_cancelled(server, http):
    body, headers = chat(stream=True, **ENDLESS), {"x-request-id": "http-5"}
    with shows(server, "http-5", "gateway", CHAT, "cancelled"), http.stream("POST", CHAT, json=body, headers=headers):
        pass
    wait_for(lambda: server.records(request_id="http-5", process="frontend", outcome="cancelled"), 30)


def test_gateway_cancelled_in_mid_body(server):
    with shows(server, "http-6", "gateway", COMPLETIONS, "cancelled"):
        send_raw(server, "http-6", '{"prompt', length=100).close()


def test_gateway_server_fault(server, http):
    server.broken.touch()
    with shows(server, "http-7", "gateway", CHAT, "server_fault"):
        assert post(http, CHAT, "http-7", with_photo()).status_code == 500
    faults = server.records(request_id="http-7", level="ERROR")
    assert {record["process"]: "traceback" in record for record in faults} == {
        "projector": True,
        "vision_encoder": False,
        "frontend": False,
        "gateway": False,
    }


def test_a_request_without_an_id_gets_one(server, http):
    made = [http.post("/tokenize", json={"prompt": SECRET}).headers["x-request-id"] for _ in range(2)]
    assert made[0] != made[1]
    wait_for(lambda: server.records(request_id=made[1], process="frontend"), 30)


def test_a_hostile_id_is_escaped(server, http):
    server.infer("orchestrator_unary", "a\ndraftline: ready\x1b\u2028", text_input="Hi", max_tokens=1)
    wait_for(lambda: len(server.records(request_id="a%0Adraftline:%20ready%1B%E2%80%A8")) == 2, 30)
    echoed = http.get("/v1/models", headers={b"x-request-id": b"a b\xff" + b"c" * 5000}).headers["x-request-id"]
    assert echoed == "a%20b%FF".ljust(128, "c")
