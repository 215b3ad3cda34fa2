"""The log's formats and levels, without a server."""

import asyncio
import json
import logging
import threading

import httpx2
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from draftline.cli import main
from draftline.config import Settings
from draftline.config.server import ServerSettings
from draftline.errors import InvalidRequest
from draftline.gateway.app import create_app
from draftline.launch.output import Output
from draftline.logs import announce, logging_to_stderr
from draftline.serving.environment import Notices
from draftline.serving.monitoring.requests import RequestRecord, RouteCounts
from tests.support.server import free_port_flags

ROUTE = RouteCounts("triton", "orchestrator")
log = logging.getLogger("draftline.test")


@pytest.fixture
def lines_of(capsys):
    def run(action, **values):
        with logging_to_stderr(ServerSettings(**values), "test"):
            action()
        return capsys.readouterr().err.splitlines()

    return run


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text(min_size=1) | st.binary(min_size=1))
@example("x\ndraftline: ready")
@example('x outcome=answered "\r\u2028\x85draftline: ready')
def test_no_id_or_message_can_forge_a_line_or_a_field(lines_of, hostile):
    def fail():
        RequestRecord(ROUTE, hostile).end("server_fault", RuntimeError(hostile))

    first, *rest = lines_of(fail)
    assert rest and all(line.startswith("    ") for line in rest) and first.isprintable()
    assert first.split(" ")[4:7] == ["layer=triton", "route=orchestrator", "outcome=server_fault"]
    (line,) = lines_of(fail, log_format="json")
    assert json.loads(line)["outcome"] == "server_fault"


@pytest.mark.parametrize(
    ("values", "count", "quotes"),
    [({}, 0, False), ({"access_log": True, "log_level": "error"}, 1, False), ({"log_level": "debug"}, 1, True)],
)
def test_a_refusal_is_logged_by_setting_and_quoted_only_for_debugging(lines_of, values, count, quotes):
    lines = lines_of(lambda: RequestRecord(ROUTE, "").end("refused", InvalidRequest("a prompt")), **values)
    assert (len(lines), "a prompt" in str(lines)) == (count, quotes)


def test_the_level_hides_all_but_the_announcements(lines_of):
    def say():
        log.info("plain")
        log.warning("beware")
        announce("ready")

    assert lines_of(say) == ["draftline: plain", "draftline: WARNING: beware", "draftline: ready"]
    assert lines_of(say, log_level="error") == ["draftline: ready"]


def test_a_start_error_keeps_its_words_in_json(capsys):
    assert main(["serve", "--log-format", "json", "--set", "server.min_shm_mib=1000000000", *free_port_flags()]) == 1
    record = json.loads(capsys.readouterr().err.splitlines()[-1])
    assert record["level"] == "ERROR" and record["message"].startswith("draftline: error: /dev/shm has")


def test_what_others_print_becomes_json_too(lines_of):
    def show():
        output = Output(ServerSettings(log_format="json"), Notices(None))
        output.show("E1227 14:00:00.1 7 server.cc:1] 100% broken\n")
        output.show("a plug-in's print\n")

    records = [json.loads(line) for line in lines_of(show, log_format="json")]
    assert [(record["level"], record["message"][-11:]) for record in records] == [
        ("ERROR", "100% broken"),
        ("WARNING", "-in's print"),
    ]


def test_after_a_failure_tritons_echo_is_muted_but_not_our_records(lines_of, tmp_path):
    ours = ["draftline: ERROR: request", "    Traceback"]

    def show():
        (notices := Notices(tmp_path)).post("failed", "it broke")
        output = Output(ServerSettings(), notices)
        for line in ("E1227 14:00:00.1 7 model.cc:1] it broke", "    at its stack", *ours):
            output.show(f"{line}\n")

    assert lines_of(show) == ours


def test_a_thread_that_dies_is_logged(lines_of):
    def die():
        (thread := threading.Thread(target=lambda: 1 / 0, name="doomed")).start()
        thread.join()

    record = json.loads(*lines_of(die, log_format="json"))
    assert record["message"] == "the thread doomed failed" and "ZeroDivisionError" in record["traceback"]


def test_the_gateways_own_fault_is_logged_once_with_its_traceback(lines_of):
    class BrokenHealth:
        async def check(self):
            raise KeyError("a bug")

    async def ask():
        transport = httpx2.ASGITransport(create_app(None, Settings(), "", BrokenHealth(), None))
        async with httpx2.AsyncClient(transport=transport) as http:
            response = await http.get("http://gateway/health", headers={"x-request-id": "mine"})
        assert (response.status_code, response.headers["x-request-id"]) == (500, "mine")

    record = json.loads(*lines_of(lambda: asyncio.run(ask()), log_format="json"))
    assert (record["request_id"], record["outcome"]) == ("mine", "server_fault") and "KeyError" in record["traceback"]
