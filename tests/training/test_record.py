"""`speculation.record_dir`: what a server keeps, and that `train-head` and `bench` ask the same again."""

import errno
import json
import os
import threading
from contextlib import closing, contextmanager

import pytest

from draftline import record_files as files
from draftline.bench.datasets import load_conversations
from draftline.bench.passes import Workload
from draftline.cli import main
from draftline.config import load_settings
from draftline.errors import SetupError
from draftline.local import LocalEngine
from draftline.record_files import RecordWriter, record_files, record_rows
from draftline.serving import recorder
from draftline_client import InvalidRequestError
from tests.support.server import Server
from tests.support.tiny_vision import image_file, picture, tiny
from tests.support.training import BRIEF, answers_by_prompt, chat

PICTURES = [image_file(picture(50, 50, seed)) for seed in range(2)]
REQUESTS = [
    {"prompt": "Once upon a time, in Zürich", "max_tokens": 5},
    {"messages": chat("Hi", "Hello", "Why?"), "chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 5},
    {"prompt": "Which is larger?", "images": PICTURES, "max_tokens": 5},
    {"messages": chat("Hi", "Hello", "And this?"), "images": PICTURES[1:], "max_tokens": 5},
]


def recording(folder):
    values = {"model": str(tiny("idefics3").folder), "target_device": "cpu", "engine.kv_cache_gib": 0.01}
    return closing(LocalEngine(load_settings(None, values | {"speculation.record_dir": str(folder)})))


def rows(folder):
    return [row for _, row in record_rows(folder)]


def test_recorded_requests_are_asked_again_by_bench_and_train_head(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("draftline.training.data.answering._SAMPLED_SHARE", 0)
    record, flags = tmp_path / "record", BRIEF | {"model": tiny("idefics3").folder, "answers": 4}
    with recording(record) as engine:
        answers = [engine.stream(**request).answer() for request in REQUESTS]
        prompts = [engine.tokenize(**{k: v for k, v in each.items() if k != "max_tokens"}) for each in REQUESTS]
        engine.generate(input_ids=[5, 6], max_tokens=2)
        with pytest.raises(InvalidRequestError):
            engine.generate("Refused", temperature=-1)
    assert [row["answer"]["text"] for row in rows(record)] == [answer.text for answer in answers]
    assert rows(record)[1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert [path.stat().st_mode & 0o777 for path in (record, *record.iterdir())] == [0o700, 0o600]

    train(tmp_path / "head", prompts=record, **flags)
    assert answers_by_prompt(tmp_path / "head/data") == {
        tuple(prompt): answer.token_ids for prompt, answer in zip(prompts, answers, strict=True)
    }
    assert (tmp_path / "head/data").stat().st_mode & 0o777 == 0o700

    with recording(record) as engine:
        again = Workload(load_conversations([record], None, None), None, 1).run(engine.generate, "")
    assert [answer.token_ids for answer in again.answers] == [answer.token_ids for answer in answers]

    assert len(rows(record)) == 8
    train(tmp_path / "head", prompts=record, **flags)
    assert "using the answers in" in capsys.readouterr().out


def test_requests_do_not_wait_for_a_stuck_disk_and_the_loss_is_logged(tmp_path, monkeypatch, caplog):
    disk, append = threading.Event(), RecordWriter.append
    monkeypatch.setattr(RecordWriter, "append", lambda *arguments: disk.wait(60) and append(*arguments))
    monkeypatch.setattr(recorder, "_MOST_WAITING_BYTES", 10_000)

    with recording(tmp_path) as engine:
        for text in ("one", "two", "three"):
            engine.generate(text, max_tokens=1)
        disk.set()

    assert [row["raw_prompt"] for row in rows(tmp_path)] == ["one", "two"]
    assert "1 requests so far are missing from the record" in caplog.text


def test_the_newest_rows_stay_within_the_cap_across_restarts(tmp_path):
    (tmp_path / "notes.jsonl").write_text("x" * 9000)
    for number in range(300):
        if number % 70 == 0:
            writer = RecordWriter(tmp_path, 4000)
        writer.append({"number": number, "text": "x" * (number * 7 % 90)})
        assert (size := sum(path.stat().st_size for path in record_files(tmp_path))) <= 4000
    with pytest.raises(ValueError, match="above an eighth"):
        writer.append({"text": "x" * 500})

    numbers = [row["number"] for row in rows(tmp_path)]
    assert (numbers, size > 3000) == (list(range(numbers[0], 300)), True)
    assert (tmp_path / "notes.jsonl").exists()


def test_two_writers_share_the_cap(tmp_path):
    writers = [RecordWriter(tmp_path, 4000, writers=2) for _ in range(2)]
    for number in range(400):
        writers[number * number // 7 % 2].append({"number": number, "text": "x" * (number * 7 % 90)})
        assert sum(path.stat().st_size for path in record_files(tmp_path)) <= 4000

    assert {row["number"] for row in rows(tmp_path)} >= set(range(390, 400))


def test_half_a_line_spoils_no_other(tmp_path, monkeypatch):
    @contextmanager
    def full_disk(path):
        with path.open("ab") as file:
            file.write(b'{"half')
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield

    writer = RecordWriter(tmp_path, 4000)
    writer.append({"number": 1})
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files, "_open_private", full_disk)
        writer.append({"number": 2})
    writer.append({"number": 3})
    with record_files(tmp_path)[0].open("a") as file:
        file.write('{"being written')

    assert [row["number"] for row in rows(tmp_path)] == [1, 3]


def test_what_cannot_be_used_is_named(train, tmp_path):
    with pytest.raises(SetupError, match="holds no record"):
        train(tmp_path / "head", prompts=tmp_path)
    RecordWriter(tmp_path, 4000).append({"draftline_record": 2})
    with pytest.raises(SetupError, match="a record of version 2; this Draftline reads 1"):
        load_conversations([tmp_path], None, None)
    with pytest.raises(SetupError, match="holds other files"):
        train(tmp_path / "head", prompts=tmp_path, data=tmp_path)
    with pytest.raises(SetupError, match=r"speculation\.record_dir: cannot use"):
        recording(record_files(tmp_path)[0])


def test_the_folder_is_relative_to_the_settings_file(tmp_path):
    (tmp_path / "draftline.toml").write_text('[speculation]\nrecord_dir = "traffic"\n')
    assert load_settings(tmp_path / "draftline.toml").speculation.record_dir == str(tmp_path / "traffic")


@pytest.mark.slow
def test_a_server_records_both_ports_and_bench_replays_them(tmp_path):
    record, dataset = tmp_path / "record", tmp_path / "rows.jsonl"
    dataset.write_text(json.dumps({"messages": chat("Through the OpenAI port")}))
    brief = ["--concurrency", "1", "--requests", "3", "--max-tokens", "4"]
    with Server(
        tiny("idefics3").folder, "ngram", openai=True, colocate=True, speculation__record_dir=str(record)
    ) as server:
        answer = server.client.generate(**REQUESTS[2])
        assert main(["bench", str(dataset), "--url", f"http://127.0.0.1:{server.openai_port}", *brief]) == 0
        assert main(["bench", str(record), "--url", server.url, *brief]) == 0

    first, *others = rows(record)
    assert first["answer"]["text"] == answer.text
    assert chat("Through the OpenAI port") in [row.get("messages") for row in others]
    assert first["messages"] in [row.get("messages") for row in others]
