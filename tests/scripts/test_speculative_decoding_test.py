import json
import re

import pytest

from scripts.speculative_decoding_test import main
from tests.support.server import Server
from tests.support.tiny_vision import image_file, picture, tiny

THEIR_ROWS = [
    {"input": "The tide came in at noon.", "instruction": "Go on.", "output": "word " * 14},
    {"input": "long " * 100, "instruction": "Is skipped.", "output": "word"},
]


@pytest.fixture(scope="module")
def relaxed_server(gateway_server):
    """It takes nearly any draft, so its answers change with speculation."""
    draft = gateway_server.client.status()["draft"]
    relaxed = {"speculation__relaxed__top_k": 100, "speculation__relaxed__delta": 1}
    with Server(tiny("idefics3").folder, draft, colocate=True, **relaxed) as server:
        yield server


@pytest.fixture
def run(gateway_server, tmp_path, capsys):
    def run(*flags, rows=THEIR_ROWS, url=gateway_server.url):
        dataset, report = tmp_path / "rows.json", tmp_path / "report.json"
        dataset.write_text(json.dumps(rows))
        usual = ["--url-target", url, "--dataset", dataset, "--max-input-len", 50, "--report", report]
        status = main([str(word) for word in (*usual, "--num-draft-tokens", 2, 5, *flags)])
        return status, capsys.readouterr().out, json.loads(report.read_text())["lengths"]

    return run


def test_all_turns_and_images_are_compared_at_each_length(run, tmp_path):
    (tmp_path / "a.png").write_bytes(image_file(picture(50, 50)))
    rows = [{"turns": ["Name a river.", "And another."]}, {"question": "What is this?", "image": "a.png"}]

    status, output, (plain, two, five) = run("--max-tokens", 12, "--concurrency", 2, rows=rows)

    assert (status, output.splitlines()[-1]) == (0, "failed/total: 0/9")
    assert (plain["drafted"], plain["speed_up"]) == (0, 1)
    assert 0 < five["acceptance"] < two["acceptance"] < 1
    assert plain["tokens_per_round"] <= 1 < two["tokens_per_round"] <= 3


def test_bls_mode_takes_their_flags(run):
    flags = "--execute-bls-speculative-decoding --use-draft-logits --return-generation-logits --return-perf-metrics -v"
    values = "--temperature 0.7 --repetition-penalty 1.1 --presence-penalty 0.1 --end-id 5 --pad-id 0 -b 1"

    status, output, _ = run(*flags.split(), *values.split(), "--bad-words", "the", "--stop-words", "zzz")

    assert (status, output.count("Outputs match")) == (0, 3), output


@pytest.mark.parametrize(
    "flags",
    [
        "--frequency-penalty 0.5 --return-target-model-accepted-token-logits",
        "--top-k 5 --seed 4",
        "--return-draft-model-draft-logits --disable-output-comparison",
    ],
)
def test_client_driven_mode_on_one_server_drafts_with_the_draft_model(run, gateway_server, flags):
    status, output, (_, two, _) = run("--url-draft", gateway_server.url, *flags.split())

    assert status == 0, output
    assert 0 < two["acceptance"] < 1


def test_client_driven_mode_takes_drafts_from_another_server(run, gateway_server, relaxed_server):
    before = relaxed_server.client.status()["generated_tokens"]

    status, output, _ = run("--url-draft", relaxed_server.url, "--url-control", relaxed_server.url)

    assert status == 0, output
    assert relaxed_server.client.status()["generated_tokens"] > before


def test_client_driven_mode_ends_at_the_end_id(run, gateway_server):
    ids = gateway_server.client.generate("The tide came in at noon. Go on.", max_tokens=8).token_ids

    status, output, lengths = run("--url-draft", gateway_server.url, "--end-id", ids[-1])

    assert status == 0, output
    assert {row["tokens"] for row in lengths} == {ids.index(ids[-1])}


def test_a_changed_answer_fails_and_shows_where(run, relaxed_server):
    status, output, (plain, *relaxed) = run("--max-tokens", 40, url=relaxed_server.url)

    assert (status, plain["failed"], [row["failed"] for row in relaxed]) == (1, 0, [1, 1])
    was, became = re.search(r"Outputs don't match, first at token \d+: \[(\d+).* became \[(\d+)", output).groups()
    assert was != became


def test_requests_that_all_fail_do_not_match(run):
    status, output, _ = run("--temperature", -1, "--disable-output-comparison")

    assert (status, output.splitlines()[-1]) == (1, "failed/total: 3/3")
    assert "temperature must be" in output


def test_a_server_that_chooses_to_draft_nothing_passes_unless_it_has_no_drafter(run, gateway_server, monkeypatch):
    status, output, (_, auto) = run("--max-tokens", 1, "--num-draft-tokens", "auto")
    assert (status, auto["drafted"]) == (0, 0), output

    without_drafter = gateway_server.client.status() | {"draft": "none"}
    monkeypatch.setattr("draftline_client.Client.status", lambda *_: without_drafter)
    assert run("--max-tokens", 1, "--num-draft-tokens", "auto")[0] == 1


def test_recorded_chats_are_compared(run):
    rows = [
        {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]},
        {"conversations": [{"from": "human", "value": "Name a lake."}, {"from": "gpt", "value": "Baikal."}]},
    ]

    status, output, _ = run("--max-tokens", 6, rows=rows)

    assert (status, output.splitlines()[-1]) == (0, "failed/total: 0/6")


def test_a_run_without_drafts_proves_nothing_and_fails(run):
    status, output, _ = run("--max-tokens", 1)

    assert status == 1
    assert "Nothing was drafted at length 2" in output
