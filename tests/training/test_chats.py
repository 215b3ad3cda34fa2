"""Recorded chats as a source of prompts: the head must learn from the very requests that a server gets."""

import base64
import json
from types import SimpleNamespace

import pytest

from draftline.errors import SetupError
from draftline.local import LocalEngine
from draftline.training.data.conversations import Conversations
from draftline.training.data.sources import PromptFile
from tests.support.tiny_vision import image_file, picture, tiny
from tests.support.training import BRIEF, answers_by_prompt, chat


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_chats_and_their_images_are_asked_as_a_server_would_be(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("draftline.training.data.answering._SAMPLED_SHARE", 0)
    model, files = tiny("qwen3_vl").folder, [image_file(picture(64, 48, seed)) for seed in range(2)]
    (tmp_path / "a.png").write_bytes(files[0])
    text, system = {"type": "text", "text": "Which?"}, {"role": "system", "content": "Be brief."}
    inline, remote = (
        {"type": "image_url", "image_url": {"url": url}}
        for url in (f"data:image/png;base64,{base64.b64encode(files[1]).decode()}", "https://example.invalid/a.png")
    )
    rows = [
        {"messages": [system, *chat("Hi", "Hello", "Why?", "So.")]},
        {"conversations": [{"from": "gpt", "value": "Nobody asked."}]},
        {"messages": chat([text, remote])},
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "image": "a.png"},
        {"messages": [system, *chat([text, inline], "That.", "Sure?")]},
    ]
    requests = [
        {"messages": [system, *chat("Hi", "Hello", "Why?")]},
        {"messages": chat("What?"), "images": files[:1]},
        {"messages": [system, *chat([text, {"type": "image"}], "That.", "Sure?")], "images": files[1:]},
    ]

    train(tmp_path / "head", model=model, prompts=write(tmp_path / "chats.jsonl", rows), answers=3, **BRIEF)

    engine = LocalEngine(model, draft="none", target_device="cpu")
    try:
        served = {tuple(engine.tokenize(**each)): engine.generate(**each, max_tokens=5).token_ids for each in requests}
    finally:
        engine.close()
    assert answers_by_prompt(tmp_path / "head/data") == served
    output = capsys.readouterr().out
    assert "4 prompts (4 chats, 3 of them with images)" in output
    assert "skipped 1 rows in which no user speaks" in output
    assert "left out 1 prompts that the target refused; the last one: train-head fetches no image" in output


def test_later_passes_ask_earlier_turns_but_none_that_is_held_out(tmp_path):
    tools = [{"type": "function", "function": {"name": "look"}}]
    rows = [{"messages": chat("Kept out")}, {"messages": chat("Kept out", "a", "Second", "b", "Third"), "tools": tools}]
    options = SimpleNamespace(seed=0, workers=1, scenes=0)
    conversations = Conversations(options, PromptFile(write(tmp_path / "chats.jsonl", rows)), worker=0, start=0)

    held_out, whole, *later = (next(conversations) for _ in range(20))

    assert (held_out.is_held_out, whole.is_held_out, whole.is_repeat) == (True, False, False)
    assert (whole.messages, whole.chat.tools) == (rows[1]["messages"], tools)
    assert {(len(each.messages), each.is_repeat, each.is_held_out) for each in later} == {
        (3, True, False),
        (5, True, False),
    }


def test_tools_reach_the_template(train, tmp_path):
    rows = [{"messages": chat(text), "tools": [{"type": "function"}]} for text in ("One", "Two", "Three")]
    with pytest.raises(SetupError, match=r"refused 200 prompts in a row; the last one: tools\[0\] must be"):
        train(tmp_path / "head", prompts=write(tmp_path / "chats.jsonl", rows), **BRIEF)


def test_a_file_of_prompts_keeps_the_digest_that_older_folders_hold(tmp_path):
    rows = [{"prompt": "one"}, {"prompt": "two", "messages": chat("Not read")}]
    assert PromptFile(write(tmp_path / "prompts.jsonl", rows)).digest == "e5608bd053c37ba0"
