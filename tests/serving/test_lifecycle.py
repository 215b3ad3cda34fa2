"""One small server goes through overload, faults and SIGTERM. The tests run in this order; the last ends it."""

import os
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from draftline_client import Client, InvalidRequestError, RequestError, UnavailableError
from tests.support.server import Server, free_ports, wait_for
from tests.support.tiny_vision import HIDDEN, tiny

pytestmark = pytest.mark.slow

SMALL_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
FATAL_ID = 77
HOOK = f"""
def hook(ids, positions, rows):
    if ((ids == {FATAL_ID}) & (positions == 0)).any():
        raise RuntimeError("the hook broke")
    return rows
"""
LONG = {"max_tokens": 2000, "ignore_eos": True}


def can_shrink_shm():
    try:
        return subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    hook = tmp_path_factory.mktemp("hook") / "hook.py"
    hook.write_text(HOOK)
    (health_port,) = free_ports(1)
    settings = {"engine__max_batch_size": 1, "limits__max_queue_depth": 2, "server__health_port": health_port}
    settings |= {"embeddings__hook": f"{hook}:hook", "server__exclude_input_in_output": True}
    with Server(tiny("sentencepiece").folder, prefix=SMALL_SHM * can_shrink_shm(), colocate=True, **settings) as server:
        server.health_url = f"http://127.0.0.1:{health_port}"
        yield server


def status_of(url):
    try:
        with urllib.request.urlopen(url) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def comes_back(server, starts):
    wait_for(lambda: status_of(f"{server.health_url}/ready") == 503)
    wait_for(lambda: status_of(f"{server.http_url}/v2/health/ready") != 200)
    assert status_of(f"{server.health_url}/live") == 200
    assert (server.metrics()["draftline_ready"], server.metrics()["draftline_restarts_total"]) == (0, starts - 1)
    server.wait_until_ready(starts).client.wait_until_ready()
    assert status_of(f"{server.health_url}/ready") == 200
    assert len(server.client.generate("Hello", max_tokens=3, ignore_eos=True).token_ids) == 3


def test_a_text_model_serves_by_every_route_and_keeps_its_spaces(small, photo):
    text = " to be  or\n  not"
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": text}
    for model in ("orchestrator", "ensemble"):
        responses = small.stream(model, text_input="Hello", stream=True, **guide)
        assert b"".join(response["text_output"].item() for response in responses).decode() == text
    with pytest.raises(InvalidRequestError, match="text-only"):
        small.client.generate("Hello", images=[photo])
    with pytest.raises(InvalidRequestError, match="no draft model"):
        small.client.generate("Hello", use_draft_model=True)


def test_a_full_queue_answers_unavailable(small):
    streams = []
    for waiting in range(3):
        streams.append(small.client.stream("Hello", **LONG))
        wait_for(lambda count=waiting: ((now := small.client.status())["running"], now["waiting"]) == (1, count))
    with pytest.raises(UnavailableError, match="max_queue_depth"):
        small.client.generate("Hello", max_tokens=1)
    with pytest.raises(Exception, match=r"StatusCode\.UNAVAILABLE"):
        small.infer("orchestrator_unary", text_input="Hello")
    with Client(small.url, retries=10) as patient:
        retried = patient.stream("Hello", max_tokens=1)
        wait_for(lambda: small.metrics()["draftline_queue_depth"] == 2)
        for stream in streams:
            stream.cancel()
        assert retried.answer().finish_reason


@pytest.mark.skipif(not can_shrink_shm(), reason="needs a mount namespace")
def test_a_tensor_larger_than_shared_memory_gets_an_error_that_says_so(small):
    with pytest.raises(RequestError, match="--shm-size"):
        small.client.generate(input_embeds=np.zeros((80 * 2**20 // (4 * HIDDEN), HIDDEN), np.float32))
    assert small.client.generate("Hello", max_tokens=1).finish_reason


def test_a_dead_model_process_fails_requests_and_the_server_comes_back(small):
    before = small.descendants()
    (victim,) = (pid for pid, command in before.items() if "/orchestrator/" in command)
    stream = small.client.stream("Hello", **LONG)
    next(stream)
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(UnavailableError):
        stream.answer()
    comes_back(small, starts=2)
    assert "the process of orchestrator died; restarting" in small.log
    assert not any(Path(f"/proc/{pid}").exists() for pid in before)


def test_a_dead_loop_does_the_same(small):
    with pytest.raises(RequestError, match="the hook broke"):
        small.client.generate(input_ids=[FATAL_ID, 5], request_id="fatal")
    comes_back(small, starts=3)
    assert "ERROR: request request_id=fatal" in small.log


def test_the_counts_outlive_the_restarts(small):
    metrics, requests = small.metrics(), 'draftline_requests_total{{layer="triton",outcome="{}",route="orchestrator"}}'
    assert (metrics["draftline_restarts_total"], metrics["draftline_ready"]) == (2, 1)
    assert metrics[requests.format("refused")] == 2 and metrics[requests.format("server_fault")] >= 1


def test_sigterm_lets_running_requests_finish_and_refuses_new_ones(small):
    running = [small.client.stream("Hello", max_tokens=700, ignore_eos=True) for _ in range(2)]
    wait_for(lambda: small.client.status()["requests"] == 2)
    small.process.terminate()
    wait_for(lambda: not small.client.is_ready())
    assert status_of(f"{small.health_url}/ready") == 503
    with pytest.raises(UnavailableError, match="stopping"):
        small.client.generate("Hello", max_tokens=1)
    assert [len(stream.answer().token_ids) for stream in running] == [700, 700]
    assert small.process.wait(60) == 0
