"""A split server goes through pauses, hangs and deaths. The tests run in this order; the last ends it."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from draftline.launch.shared_memory import SHARED_MEMORY
from draftline_client import UnavailableError
from tests.support.server import Server, wait_for
from tests.support.tiny_vision import image_file, picture, tiny

pytestmark = pytest.mark.slow

HANG_SECONDS, PAUSE_SECONDS = 10, 2.5
ENDLESS_ID = 77
HOOK = f"""
import threading

def hook(ids, positions, rows):
    if ((ids == {ENDLESS_ID}) & (positions == 0)).any():
        threading.Event().wait()
    return rows
"""
LONG = {"max_tokens": 300, "ignore_eos": True}


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    hook = tmp_path_factory.mktemp("hook") / "hook.py"
    hook.write_text(HOOK)
    settings = {"embeddings__hook": f"{hook}:hook", "server__hang_seconds": HANG_SECONDS}
    with Server(tiny("idefics3").folder, "ngram", vision__feature_cache_mib=0, **settings) as server:
        yield server


def process_of(server, model):
    (process_id,) = (pid for pid, command in server.descendants().items() if f"/{model}/" in command)
    return psutil.Process(process_id)


def pause(process):
    process.suspend()
    time.sleep(PAUSE_SECONDS)
    process.resume()


def regions_of(server):
    return list(SHARED_MEMORY.glob(f"draftline-{server.process.pid}-*"))


def comes_back(server, starts, cause):
    server.wait_until_ready(starts).client.wait_until_ready()
    assert f"{cause}; restarting" in server.log
    assert len(server.client.generate("Hello", max_tokens=3, ignore_eos=True).token_ids) == 3


@pytest.mark.parametrize("model", ["target_model", "draft_model", "orchestrator"])
def test_a_stream_rides_out_a_pause(split, model):
    expected, process = split.client.generate("Hello", num_draft_tokens=2, **LONG), process_of(split, model)
    stream = split.client.stream("Hello", num_draft_tokens=2, **LONG)
    next(stream)

    pause(process)

    assert stream.answer().token_ids == expected.token_ids
    assert "restarting" not in split.log and "cannot ride out" not in split.log


@pytest.mark.parametrize("model", ["orchestrator", "vision_encoder", "target_model"])
def test_a_request_that_comes_during_a_pause_gets_its_own_answer(split, model):
    def answer(width):
        return split.client.generate("Hello", images=[image_file(picture(width, 70))], max_tokens=8).token_ids

    expected, process = [answer(100), answer(40)], process_of(split, model)
    process.suspend()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(answer, 100)
        pause(process)

    assert [first.result(), answer(40)] == expected
    assert "restarting" not in split.log


def test_a_round_that_never_ends_restarts_the_server(split):
    with pytest.raises(UnavailableError):
        split.client.generate(input_ids=[ENDLESS_ID, 5])
    comes_back(split, 2, f"a round has hung for {HANG_SECONDS} s (server.hang_seconds)")


def test_a_dead_target_restarts_it_too(split):
    stream = split.client.stream("Hello", **LONG)
    next(stream)
    process_of(split, "target_model").kill()
    with pytest.raises(UnavailableError):
        stream.answer()
    comes_back(split, 3, "the process of target_model died")


def test_the_next_start_removes_what_a_killed_server_left(split):
    def start_another():
        refused = Server("/no/such/model").launch()
        assert refused.process.wait(120) == 1

    in_use = regions_of(split)
    start_another()
    assert len(in_use) > 8 and regions_of(split) == in_use

    processes = [psutil.Process(pid) for pid in (split.process.pid, *split.descendants())]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # None gets to tidy up after another.
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_for(lambda: start_another() or not regions_of(split))
