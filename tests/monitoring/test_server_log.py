"""What a server says while it starts and runs."""

import time

import pytest

from tests.support.monitored_server import MonitoredServer
from tests.support.server import wait_for
from tests.support.tiny_vision import tiny


def test_the_start_names_its_phases_and_parts(server):
    folder, messages = tiny("idefics3").folder, [record["message"] for record in server.records()]
    start = messages[: next(n for n, message in enumerate(messages) if message.startswith("draftline: ready in"))]
    assert [message.partition(" took ")[0] for message in start if " took " in message] == [
        "loading the models and building the engine",
        "warming up the prompt stages",
        "connecting the gateway",
    ]
    assert {
        f"target: {folder} on cpu in float32; weights from {folder}",
        "drafter: ngram (chosen by --draft auto)",
        f"vision tower: the model's own on cpu; weights from {folder}",
        f"projector: {server.broken.parent}/projector.py:Projector on cpu; weights from its factory",
    } <= set(start)
    (warning,) = server.records(level="WARNING")
    assert warning["process"] == "projector" and "random" in warning["message"]


def test_the_load_is_logged_until_the_server_is_idle(server):
    before = len(server.records(message="load"))
    with server.client.stream("one two " * 20, max_tokens=1500, ignore_eos=True):
        busy = wait_for(lambda: [line for line in server.records(message="load")[before:] if "acceptance" in line])[0]
    assert busy["generated_tokens_per_second"] > 0 and 0 <= busy["acceptance"] <= 1
    assert busy["draft_length"] == server.metrics()["draftline_draft_length"] == 2

    def is_quiet():
        count = len(server.records(message="load"))
        time.sleep(0.7)
        return len(server.records(message="load")) == count

    wait_for(is_quiet, 30)


@pytest.mark.slow
def test_a_projector_with_the_wrong_row_count_fails_the_start(tmp_path):
    quiet = {"server__log_format": "text", "server__log_level": "error", "server__access_log": False}
    server = MonitoredServer(tmp_path, missing_rows=1, openai=False, **quiet).launch()
    assert server.process.wait(300) == 1
    rows = tiny("idefics3").processor.image_seq_len
    *faults, last = server.log.splitlines()
    for fault, route in zip(faults, ("projector", "vision_encoder"), strict=True):  # The stage, then its caller.
        assert fault.startswith(f"draftline: ERROR: request request_id=warm-up layer=stage route={route} ")
    assert last.startswith("draftline: error: the dummy picture did not go through: ")
    assert f"gave {rows - 1} rows for an image that has {rows} placeholders" in last
