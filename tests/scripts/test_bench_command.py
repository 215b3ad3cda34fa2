import base64
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from draftline.bench.measures import Reply, Run
from draftline.bench.sweep import time_level
from draftline.cli import main
from tests.support.gateway_server import API_KEY
from tests.support.tiny_vision import image_file, picture

PICTURE = image_file(picture(50, 50))
QUESTION = {"type": "text", "text": "What is this?"}
LINK = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"}}
ROWS = [
    {"turns": ["Name a river, and say at some length where it flows.", "And another."]},
    {"messages": [{"role": "user", "content": [QUESTION, LINK]}, {"role": "assistant", "content": "Noise."}]},
    {"conversations": [{"from": "human", "value": "<image>\nAnd this?"}], "image": "a.png"},
    {"input": "The tide came in.", "instruction": "Go on.", "output": "word"},
]


@pytest.fixture
def bench(gateway_server, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_API_KEY", API_KEY)
    (tmp_path / "a.png").write_bytes(PICTURE)

    def run(*flags, rows=ROWS, url=gateway_server.url):
        dataset, report = tmp_path / "rows.jsonl", tmp_path / "report.json"
        dataset.write_text("\n".join(map(json.dumps, rows)))
        usual = ["bench", dataset, "--url", url, "--report", report, "--max-tokens", 8, "--concurrency", 2]
        status = main([str(word) for word in (*usual, "--requests", 5, "--num-draft-tokens", 3, *flags)])
        return status, capsys.readouterr(), json.loads(report.read_text())["results"] if not status else None

    return run


@pytest.fixture(params=["grpc", "openai"])
def url(request, gateway_server):
    return gateway_server.url if request.param == "grpc" else f"http://127.0.0.1:{gateway_server.openai_port}/v1"


def test_each_level_is_timed_with_and_without_drafts(bench, tmp_path):
    status, output, results = bench("--concurrency", 3, 1, "--plot", tmp_path / "plot.png")

    assert status == 0, output.err
    assert [(result["clients"], result["drafts"]) for result in results] == [(1, 0), (1, 3), (3, 0), (3, 3)]
    for plain, drafted in (results[:2], results[2:]):
        assert plain["gain"] == plain["tokens_per_round"] == 1 < drafted["tokens_per_round"] <= 4
        assert drafted["gain"] == pytest.approx(drafted["tokens_per_second"] / plain["tokens_per_second"])
        assert 0 < drafted["first_token_ms"]["p50"] < drafted["first_token_ms"]["p99"]
    last = results[-1]
    figures = [*last["first_token_ms"].values(), *last["per_token_ms"].values(), last["tokens_per_second"]]
    printed = map(float, output.out.splitlines()[-1].removesuffix("x").split())
    assert list(printed) == pytest.approx([3, 3, 5, *figures, last["tokens_per_round"], last["gain"]], abs=0.051)
    assert len(Image.open(tmp_path / "plot.png").getcolors(2**24)) > 100


def test_both_ports_ask_the_same_and_samples_repeat(bench, gateway_server):
    def work(url):
        before = gateway_server.client.status()
        status, output, results = bench("--temperature", 0.7, url=url)
        assert (status, [result["changed_answers"] for result in results or ()]) == (0, [0, 0]), output.err
        assert "5 different requests from 4 rows" in output.out
        after = gateway_server.client.status()
        return [after[name] - before[name] for name in ("prompt_tokens", "generated_tokens")], results[1]

    (tokens, result), (http_tokens, estimate) = (
        work(gateway_server.url),
        work(f"http://127.0.0.1:{gateway_server.openai_port}"),
    )
    assert tokens == http_tokens
    assert 1 < result["tokens_per_round"] <= estimate["tokens_per_round"]


def test_no_timed_request_meets_itself_in_the_prefix_cache(bench, gateway_server):
    before = gateway_server.client.status()["cached_prompt_tokens"]

    status, *_ = bench("--requests", 3, "--max-tokens", 2, rows=["A prompt of some blocks, and new. " * 4])

    assert (status, gateway_server.client.status()["cached_prompt_tokens"]) == (0, before)


def test_a_refused_row_is_left_out_by_name(bench, url, caplog):
    status, output, _ = bench("--requests", 2, "--max-tokens", 2, rows=["Hi", "long " * 9000], url=url)
    assert status == 0, output.err
    assert "left out 1 that the server refused" in caplog.text
    assert "rows.jsonl, line 2" in caplog.text

    status, output, _ = bench("--temperature", -1, rows=["Hi"], url=url)
    assert status == 1
    assert "refused every request" in output.err
    assert "temperature" in output.err


def test_a_wrong_key_ends_the_run(bench, gateway_server, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_API_KEY", "wrong")

    status, output, _ = bench(url=f"http://127.0.0.1:{gateway_server.openai_port}")

    assert status == 1
    assert "HTTP 401" in output.err


def test_a_port_of_the_other_kind_is_explained(bench, gateway_server):
    for url in (f"http://{gateway_server.url}", f"127.0.0.1:{gateway_server.openai_port}"):
        status, output, _ = bench(url=url)
        assert status == 1
        assert "--url takes the gRPC port as HOST:PORT" in output.err


@pytest.mark.parametrize(("last_seconds", "is_noisy"), [(2.1, False), (1, True)])
def test_a_plain_run_that_does_not_repeat_is_reported(caplog, last_seconds, is_noisy):
    seconds = iter([9, 2, 9, 0.5, last_seconds])  # A warm-up comes before each length.
    port = SimpleNamespace(send=lambda *_: Run([Reply(0, [next(seconds)], "text", 10)], cpu_share=0))

    results = list(time_level(port, [{"max_tokens": 10}], 1, 1, [3]))

    assert [result.gain for result in results] == [1, 4]
    assert ("timed again has a gain of" in caplog.text) == is_noisy


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--concurrency", 6], "cannot keep 6 clients busy"),
        (["--num-draft-tokens", 3, 40], "num_draft_tokens must be from 0 to"),
        (["--plot", "plot.txt"], "--plot must end in"),
        (["--report", "gone/report.json"], "its folder does not exist"),
    ],
)
def test_bad_flags_are_refused_before_the_run(bench, flags, cause):
    status, output, _ = bench(*flags)

    assert (status, output.out) == (1, "")
    assert cause in output.err
