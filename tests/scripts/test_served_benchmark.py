import json
import shutil
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from PIL import Image

from draftline.bench.http_load import Load, LoadError, Request, send
from scripts import benchmark
from scripts.benchmarks.adapters import write_adapters
from scripts.benchmarks.served import suite, timing
from scripts.benchmarks.served.cases import CASES
from scripts.benchmarks.served.endpoint import Endpoint
from scripts.benchmarks.served.groups import GROUPS, text_config
from scripts.benchmarks.served.workload import Material, Workload
from tests.support.gateway_server import API_KEY
from tests.support.server import wait_for
from tests.support.tiny_vision import HIDDEN, tiny

MATERIAL = Material(400, HIDDEN, ["Why is the sea salty?", "Name a river."])


@pytest.fixture
def url(gateway_server, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_API_KEY", API_KEY)
    yield f"http://127.0.0.1:{gateway_server.openai_port}"
    wait_for(lambda: gateway_server.client.status()["requests"] == 0)


@pytest.fixture
def run_served(gateway_server, url, tmp_path, monkeypatch):
    """Runs the command with the one server standing in for every group's. Returns its status and results."""
    monkeypatch.setattr(timing, "_SECONDS_TO_PUBLISH", 0)
    (tmp_path / "questions.jsonl").write_text('{"turns": ["Why is the sea salty?"]}\n{"prompt": "Name a river."}\n')
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.png")
    metrics, model = f"http://127.0.0.1:{gateway_server.metrics_port}/metrics", tiny("idefics3").folder

    def run(*flags):
        arguments = ["--served", "--placements", "--shrink=32", "--repeats=2", f"--output={tmp_path / 'out'}"]
        arguments += [f"--url={group}/colocated={url},{metrics}" for group in GROUPS]
        arguments += [f"--small-model={model}", f"--large-model={model}", "--case-seconds=1000"]
        arguments += [f"--prompts={tmp_path / 'questions.jsonl'}", f"--images={tmp_path}"]
        status = benchmark.main([*arguments, *flags])
        return status, json.loads((tmp_path / "out" / "served.json").read_text())

    return run


def outcomes(results):
    return {name: case["colocated"] for group in results["groups"].values() for name, case in group["cases"].items()}


def test_replies_are_the_servers_answers_in_the_order_of_the_requests(gateway_server, url):
    requests = Workload(MATERIAL, "order").random_ids(5, 12, 9)

    replies = send(url, Load(requests, clients=3), 600).replies

    prompts = [json.loads(request.body)["prompt"] for request in requests]
    expected = [gateway_server.client.generate(input_ids=ids, max_tokens=9, ignore_eos=True) for ids in prompts]
    assert [(reply.text, reply.tokens) for reply in replies] == [(answer.text, 9) for answer in expected]


def test_a_client_that_leaves_ends_its_request(gateway_server, url):
    (reply,) = send(url, Load(Workload(MATERIAL, "leave").open_chats(1), 1, leave_after=0), 600).replies

    assert (len(reply.arrivals), reply.tokens) == (1, 0)


def test_refusals_and_short_answers_fail_the_load_even_for_bystanders(url):
    (good,) = Workload(MATERIAL, "fail").random_ids(1, 4, 4)

    with pytest.raises(LoadError, match=r"HTTP 400.*prompt"):
        send(url, Load([good], 1, bystanders=[[Request(good.path, b"{}")]]), 600)
    with pytest.raises(LoadError, match="4 tokens instead of 5"):
        send(url, Load([replace(good, tokens=5)], 1), 600)


@pytest.fixture
def adapters(gateway_adapters):
    yield write_adapters(gateway_adapters, text_config(tiny("idefics3").folder))
    for folder in gateway_adapters.iterdir():
        shutil.rmtree(folder)


def test_every_case_runs(run_served, adapters, tmp_path):
    names = [case.name for case in CASES if case.group not in ("long", "wide")]
    status, results = run_served("--repeats=1", "--cases", *names)

    assert status == 0, results["failures"]
    found = outcomes(results)
    assert list(found) == names
    assert all(outcome["figures"] and outcome["load's CPU share"] > 0 for outcome in found.values())
    assert found["half-pool"]["figures"]["Answers that differ from the full pool's, of 12"] == 0
    assert "| First of its kind, prompt_embeds, first token, ms |" in (tmp_path / "out" / "served.md").read_text()


def test_the_cases_of_long_prompts_run(run_served):
    names = [case.name for case in CASES if case.group in ("long", "wide")]
    status, results = run_served("--repeats=1", "--shrink=128", "--cases", *names)

    assert status == 0, results["failures"]
    found = {name: outcome["figures"] for name, outcome in outcomes(results).items()}
    assert found["lengths"]["120,000 tokens over 12,000 tokens, the 8B shape's arithmetic"] == pytest.approx(
        26.6, abs=0.1
    )
    assert list(found) == names and all(found.values())


def test_two_loads_of_a_case_alternate(run_served, monkeypatch):
    has_drafts = []

    def noting(url, load, patience):
        has_drafts.append(b"num_draft_tokens" not in load.requests[0].body)
        return send(url, load, patience)

    monkeypatch.setattr(timing, "send", noting)
    _, results = run_served("--cases", "speculation")

    assert has_drafts[2:] == [False, True, True, False]  # After a warm-up of each.
    without, with_drafts, ratio = outcomes(results)["speculation"]["figures"].values()
    assert ratio == pytest.approx(with_drafts / without)


def test_a_changed_answer_fails_its_case_and_the_rest_go_on(run_served, monkeypatch):
    loads = []

    def changing_the_fourth(url, load, patience):
        run = send(url, load, patience)
        loads.append(load)
        if len(loads) == 4:  # Each case has a warm-up and a run.
            run.replies[0] = replace(run.replies[0], text="something else")
        return run

    monkeypatch.setattr(timing, "send", changing_the_fourth)
    status, results = run_served("--repeats=1", "--cases", "8b-128", "half-pool", "text-32")

    assert status == 1
    assert results["failures"] == ["half-pool, colocated: 1 answers differ from those of 8b-128"]
    assert outcomes(results)["text-32"]["figures"]


def test_one_at_a_time_ends_a_server_before_the_next_starts(url, tmp_path, monkeypatch):
    events = []

    def standing_in(name):
        def start(log, *arguments, **_):
            events.append(f"{name} starts")
            assert name != "vLLM" or arguments[1][-1] == "--quantization=fp8"
            ends = partial(events.append, f"{name} ends")
            return SimpleNamespace(endpoint=Endpoint(url), is_ready=lambda: True, interrupt=lambda: None, end=ends)

        return start

    monkeypatch.setattr(suite, "Draftline", standing_in("Draftline"))
    monkeypatch.setattr(suite, "VllmServer", standing_in("vLLM"))
    flags = ["--served", "--one-at-a-time", "--cases=8b-1", "--shrink=32", "--repeats=1", f"--output={tmp_path}"]
    flags += [f"--large-model={tiny('idefics3').folder}", f"--vllm-python={sys.executable}"]

    assert benchmark.main([*flags, "--vllm-flag=--quantization=fp8"]) == 0
    assert events == ["Draftline starts", "Draftline ends", "vLLM starts", "vLLM ends"]
    assert "colocated over vLLM" in (tmp_path / "served.md").read_text()
