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


def test_a_limit_takes_rows_from_all_over_the_file(tmp_path):
    rows = load(tmp_path / "rows", json.dumps([{"prompt": str(number)} for number in range(9)]), limit=3)

    assert [row.turns[0] for row in rows] == ["0", "3", "6"]


def test_the_images_of_a_folder_get_different_questions(tmp_path):
    for name in ("a.jpg", "b.PNG", "notes.txt"):
        (tmp_path / name).write_text(name)

    first, second = load_conversations([tmp_path], None, None)

    assert (first.images, second.images) == ((b"a.jpg",), (b"b.PNG",))
    assert first.turns != second.turns


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no rows"),
        (LINES + "{oops\n", "line 3: not valid JSON"),
        (LINES + '{"turns": [1]}', 'line 3: expected an object with "turns"'),
        ('[{"prompt": "Hi", "images": ["gone.png"]}]', "row 1: cannot read image .*gone.png"),
        ('[{"prompt": "Hi", "image": 4}]', "row 1: images must be paths"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        load(tmp_path / "rows", content)
