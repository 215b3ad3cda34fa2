"""Prompt files and image folders as people have them."""

import json
import os

import pytest

from draftline.errors import SetupError
from draftline.training.data.sources import PromptFile, find_images, split_images

PROMPTS = ["Grüße, alle", '[Draft] Say "hi"']
RECORDS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(PROMPTS)]
LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(PromptFile(folder / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\r\n\r\n".join(PROMPTS).encode("utf-16")),
        ("p.jsonl", "".join(f"\ufeff{line}\r\n" for line in LINES.splitlines())),
        ("p.txt", "\n" + LINES.replace("{", "{ ")),
        ("p.JSON", json.dumps(PROMPTS)),
        ("p", json.dumps(RECORDS)),
        ("p", json.dumps(RECORDS, indent=2)),
        ("p", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("p.csv", '\ufeffid,Prompt\r\n0,"Grüße, alle"\r\n,\r\n1,"[Draft] Say ""hi"""\r\n'),
        ("p.csv", 'prompt;id\nGrüße, alle;0\n"[Draft] Say ""hi""";1\n'),
        ("p.csv", '"Grüße, alle"\n[Draft] Say "hi"\n'),
        ("p.csv", '\ufeffsep=;\r\nid;prompt\r\n0;Grüße, alle\r\n1;[Draft] Say "hi"\r\n'),
        ("p.csv", '"sep=|"\nprompt|a,b\nGrüße, alle|0\n[Draft] Say "hi"|1\n'),
        ("p.csv", 'sep=;\nGrüße, alle\n[Draft] Say "hi"\n'),
        ("p.tsv", 'prompt\nGrüße, alle\n[Draft] Say "hi"\n'.encode("utf-16")),
    ],
)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name, content):
    assert read(tmp_path, name, content) == PROMPTS


@pytest.mark.parametrize(
    "content",
    [
        "Our survey,\n,\nid,prompt\n0,Why?\n1,How?\n",
        "Our survey, in May\nid;prompt\n0;Why?\n1;How?\n",
        "sep=;\nOur survey\nid;prompt\n0;Why?\n1;How?\n",
        "Our survey\nPrompt\nWhy?\nHow?\n",
    ],
)
def test_a_title_above_the_header_is_skipped_and_logged_once(tmp_path, caplog, content):
    assert read(tmp_path, "p.csv", content) == ["Why?", "How?"]
    assert caplog.text.count("Our survey") == 1


def test_plain_lines_may_begin_with_a_bracket(tmp_path):
    assert read(tmp_path, "p.txt", "\n".join(PROMPTS[::-1])) == PROMPTS[::-1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.json", '[{"prompt": "a"}, {"text": "b"}]', 'row 2: expected an object with a "prompt"'),
        ("p.csv", "id,question\n0,Why?\n", 'no column headed "prompt"'),
        ("p.csv", "id,prompt\n0,Well, why?\n", "line 2: expected 2 fields, got 3"),
        ("p.csv", "sep=;\nid;prompt\n0;Well; why?\n", "line 3: expected 2 fields, got 3"),
        ("p.csv", "Author,Ann\nid,prompt\n0,Why?\n", "if line 2 is the header, remove the lines above it"),
        ("p.csv", "id,prompt\n0,\n", "line 2: the prompt is empty"),
        ("p.csv", 'id,prompt\n0,"Why\n1,How\n', "not valid CSV"),
        ("p.txt", "Grüße\nalle".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, name, content)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SetupError, match="not a pipe"):
        PromptFile(tmp_path / "pipe")


def test_linked_folders_count_and_hidden_copies_do_not(tmp_path):
    wanted = ["photos/a.JPG", "photos/b.jfif", "elsewhere/c.png", "download"]
    for name in [*wanted, "photos/._a.JPG", "photos/.thumbnails/a.png", "photos/notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "photos/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/loop").symlink_to(tmp_path / "photos")
    assert find_images([tmp_path / "photos", tmp_path / "download"]) == tuple(tmp_path / name for name in wanted)


def test_a_held_out_image_stays_out_even_if_named_again(tmp_path):
    files = [tmp_path / f"{name}.jpg" for name in "abc"]
    for file in files:
        file.touch()
    trainable, held_out = split_images(find_images([tmp_path, *files]))
    assert held_out == [files[1]]
    assert trainable == [files[0], files[2]] * 2
