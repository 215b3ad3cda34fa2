import json

import pytest

from draftline.bench.datasets import load_conversations
from draftline.errors import SetupError

ROWS = [{"turns": ["Où?", "Why?"]}, {"prompt": "Hello"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(path, content, limit=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_conversations([path], limit, None)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.encode("utf-16"),
        "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(ROWS, indent=1),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, content):
    assert [row.turns for row in load(tmp_path / "rows", content)] == [("Où?", "Why?"), ("Hello",)]


def test_their_rows_are_raw_prompts_as_long_as_their_output(tmp_path):
    (row,) = load(tmp_path / "rows", json.dumps([{"input": "A", "instruction": "B", "output": "1 2 3 4 5 6 7"}]))

    assert (row.turns, row.is_raw, row.max_tokens) == (("A B",), True, 9)


def test_a_text_file_has_a_prompt_a_line(tmp_path):
    assert [row.turns for row in load(tmp_path / "rows", "Où?\n\n[1] Why?\n")] == [("Où?",), ("[1] Why?",)]


def test_a_recorded_chat_is_the_request_that_its_last_answer_replied_to(tmp_path, caplog):
    chat = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"), ("assistant", "So.")]
    messages, speakers = [{"role": role, "content": text} for role, text in chat], {"user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[role], "value": text} for role, text in chat[1:]]
    rows = [
        {"messages": messages, "tools": [{"type": "function"}], "max_completion_tokens": 7},
        {"conversations": []},
        {"conversations": shared, "system": "Be brief."},
        {"conversations": shared[1:2]},
    ]

    openai, sharegpt = load(tmp_path / "rows", json.dumps(rows))

    assert list(openai.messages) == list(sharegpt.messages) == messages[:4]
    assert (openai.tools, openai.max_tokens, sharegpt.tools) == ([{"type": "function"}], 7, None)
    assert "skipped 2 rows in which no user speaks" in caplog.text


def test_a_recorded_chats_images_keep_their_places(tmp_path):
    (tmp_path / "a.png").write_text("a")
    text, image = {"type": "text", "text": "Which?"}, {"type": "image"}
    linked = [{"type": "image_url", "image_url": {"url": url}} for url in ("data:,b", "a.png")]
    rows = [
        {"messages": [{"role": "user", "content": [linked[0], text, linked[1]]}]},
        {"conversations": [{"from": "human", "value": "<image>\nWhich?"}], "image": "a.png"},
    ]

    openai, llava = load(tmp_path / "rows", json.dumps(rows))

    assert (openai.messages[0]["content"], openai.images) == ([image, text, image], ("data:,b", b"a"))
    assert (llava.messages[0]["content"], llava.images) == ([image, text], (b"a",))


def test_a_limit_takes_rows_from_all_over_the_file(tmp_path):
    rows = load(tmp_path / "rows", json.dumps([{"prompt": str(number)} for number in range(9)]), limit=3)

    assert [row.turns[0] for row in rows] == ["0", "3", "6"]


def test_the_images_of_a_folder_get_different_questions(tmp_path):
    for name in ("a.jpg", "b.PNG", "notes.txt"):
        (tmp_path / name).write_text(name)

    first, second = load_conversations([tmp_path], None, None)

    assert (first.images, second.images) == ((b"a.jpg",), (b"b.PNG",))
    assert first.turns != second.turns


def test_a_file_of_questions_is_asked_in_turn_about_a_folder(tmp_path):
    for name in ("a.jpg", "b.jpg", "c.jpg"):
        (tmp_path / name).write_text(name)
    (questions := tmp_path / "questions.txt").write_text("Who?\n\nWhy?\n")

    rows = load_conversations([tmp_path], None, None, questions)

    assert [row.turns for row in rows] == [("Who?",), ("Why?",), ("Who?",)]
    with pytest.raises(SetupError, match="no data set is one"):
        load_conversations([questions], None, None, questions)
    questions.write_text("\n")
    with pytest.raises(SetupError, match=r"questions\.txt has no rows"):
        load_conversations([tmp_path], None, None, questions)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no rows"),
        (LINES + "{oops\n", "line 3: not valid JSON"),
        (LINES + '{"turns": [1]}', 'line 3: expected an object with "turns"'),
        ('[{"prompt": "Hi", "images": ["gone.png"]}]', "row 1: cannot read image .*gone.png"),
        ('{"messages": [{"role": "user", "content": 4}]}', 'line 1, message 1: expected "role" and "content"'),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "has 1 parts .* but names 0 images"),
        ('{"messages": [{"role": "user"}], "tools": "["}', '"tools" is not valid JSON'),
        ('{"conversations": []}', "has no rows in which a user speaks"),
        ('[{"prompt": "Hi", "image": 4}]', "row 1: images must be paths"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        load(tmp_path / "rows", content)
