"""Many callers at once, and callers that leave."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as triton
from PIL import Image
from tritonclient.utils import InferenceServerException

from draftline_client import CancelledError, Client
from tests.support.server import tensors, wait_for

LONG = {"text_input": "Hello", "max_tokens": 2000, "end_id": -1, "num_draft_tokens": 0}


def at_once(function, items, workers=64):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, items))


@pytest.fixture
def stops_early(client):
    """Checks afterwards that the long request began, and ended well before its length."""
    before = client.status()["generated_tokens"]
    yield lambda: wait_for(lambda: client.status()["generated_tokens"] > before)
    wait_for(lambda: client.status()["running"] == 0)
    assert 0 < client.status()["generated_tokens"] - before < 1500


@pytest.mark.parametrize("model", ["orchestrator", "ensemble"])
def test_64_streams_with_different_pictures_each_get_their_own_answer(server, model):
    images = [Image.new("RGB", (40, 30), (16 * index, 255 - 16 * index, len(model))) for index in range(16)]
    with Client(server.url, model=model) as client:

        def ask(image):
            options = {"max_tokens": 6, "ignore_eos": True, "return_log_probs": True}
            answer = client.stream("Which colour?", images=[image], **options).answer()
            return answer.token_ids, pytest.approx(answer.log_probs, abs=1e-4)

        together, alone = at_once(ask, images * 4), [ask(image) for image in images]
    assert [(ids, log_probs.expected) for ids, log_probs in together] == alone * 4
    assert all(alone[index - 1] != (ids, log_probs.expected) for index, (ids, log_probs) in enumerate(alone))


def test_unary_calls_in_waves_all_succeed(server):
    def ask(token):
        return server.infer("tensorrt_llm", input_ids=[token], request_output_len=2)["output_ids"].tolist()

    alone = [ask(token) for token in range(32)]
    for _ in range(20):
        assert at_once(ask, range(32)) == alone


def test_a_seed_gives_its_answer_under_load(client):
    def sample(seed):
        return client.generate("Hello", top_p=0.9, seed=seed, max_tokens=20, ignore_eos=True).token_ids

    alone, under_load = sample(11), at_once(sample, range(11, 27))
    assert alone == under_load[0] != under_load[1]


def test_a_short_unary_call_overtakes_a_long_one_which_stop_then_ends(server, stops_early):
    with ThreadPoolExecutor() as pool:
        long = pool.submit(server.infer, "orchestrator_unary", request_id="long", **LONG)
        stops_early()
        server.infer("orchestrator_unary", text_input="Hi", max_tokens=2)
        assert not long.done()
        server.infer("orchestrator_unary", request_id="long", stop=True)
        with pytest.raises(InferenceServerException, match="CANCELLED"):
            long.result()


def test_stop_reaches_work_behind_an_ensemble(server, stops_early):
    with ThreadPoolExecutor() as pool:
        long = pool.submit(server.stream, "ensemble", request_id="mine", **LONG)
        stops_early()
        server.stream("tensorrt_llm_bls", request_id="another", stop=True)
        assert server.client.status()["requests"] == 1
        server.stream("tensorrt_llm_bls", request_id="mine", stop=True)
        with pytest.raises(InferenceServerException, match="CANCELLED"):
            long.result()


@pytest.mark.parametrize("how", ["cancel", "drop", "close"])
def test_a_stream_that_is_left_stops(server, stops_early, how):
    client = Client(server.url)
    stream = client.stream("Hello", max_tokens=2000, ignore_eos=True, num_draft_tokens=0)
    next(stream), next(stream)
    if how == "cancel":
        stream.cancel()
        assert stream.answer().finish_reason is None
    elif how == "drop":
        del stream
    else:
        client.close()
    wait_for(lambda: server.client.status()["requests"] == 0)


def test_a_timeout_stops_a_request_that_does_not_stream(server, stops_early):
    with Client(server.url, timeout=0.5) as client, pytest.raises(CancelledError):
        client.generate("Hello", max_tokens=2000, ignore_eos=True, num_draft_tokens=0)


def test_a_cancelled_unary_call_stops(server, stops_early):
    with triton.InferenceServerClient(server.url) as client:
        call = client.async_infer("tensorrt_llm", tensors("tensorrt_llm", LONG), lambda result, error: None)
        stops_early()
        call.cancel()


def drop_http_stream(server, model, max_tokens):
    connection = http.client.HTTPConnection("127.0.0.1", server.http_port)
    body = json.dumps(LONG | {"stream": True, "max_tokens": max_tokens})
    connection.request("POST", f"/v2/models/{model}/generate_stream", body)
    with connection.getresponse() as response:
        assert response.readline().startswith(b"data: ")
    connection.close()


def test_a_closed_http_stream_stops(server, stops_early):
    drop_http_stream(server, "orchestrator", 2000)


def test_a_stream_that_is_left_behind_an_ensemble_ends_without_harm(server):
    drop_http_stream(server, "ensemble", 100)
    with Client(server.url, model="ensemble") as client, client.stream("Hi", max_tokens=100, ignore_eos=True) as stream:
        next(stream)
