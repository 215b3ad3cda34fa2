"""Prompt files and data sets: what a program wrote is read back, and anything else is read or refused by name."""

import csv
import io
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftline.bench.datasets import load_conversations
from draftline.errors import SetupError
from draftline.training.data.sources import PromptFile
from draftline.training.data.tables import table_prompts

QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
ORDERS = st.sampled_from([1, -1])
TEXTS = st.lists(st.sampled_from([*',;\t"\n {}[]\\é一\u2028\x85😀a', "prompt", "sep="]), min_size=1, max_size=6)
PROMPTS = st.lists(TEXTS.map("".join).map(str.strip).filter(bool), min_size=1, max_size=4)
PIECES = [*'[]{},;:"\n\r\t\0 1', "prompt", '"prompt"', "sep=", "\ufeff", '"\\ud800"', "9" * 5000, "[" * 5000]
KEYS = st.sampled_from(["prompt", "turns", "question", "input", "instruction", "output", "image", "images"])
VALUES = st.sampled_from(["Hi", "", "\0", "\ud800", ".", "x" * 5000, 0, 1, None, {}])
PARTS = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "image", "image_url", 0])}, optional={"text": VALUES, "image_url": VALUES}
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", 0])}, optional={"content": VALUES | st.lists(PARTS, max_size=2)}
)
CHATS = st.fixed_dictionaries(
    {"messages": st.lists(MESSAGES, max_size=2)}, optional=dict.fromkeys(["tools", "image", "max_tokens"], VALUES)
)
ROWS = st.lists(st.dictionaries(KEYS, VALUES | st.lists(VALUES, max_size=2), max_size=4) | VALUES | CHATS, max_size=3)
CONTENTS = st.one_of(
    st.binary(max_size=20),
    st.builds(str.encode, st.lists(st.sampled_from(PIECES), max_size=10).map("".join), ENCODINGS),
    ROWS.map(json.dumps).map(str.encode),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@QUICK
@given(PROMPTS, st.sampled_from(",;\t"), st.sampled_from([None, "id", "a, b, c", "a;b;c", "a\nb"]), ENCODINGS, ORDERS)
@example(["x" * 200_000], ",", "id", "utf-8", 1)
def test_a_table_is_read_back(folder, prompts, delimiter, other_column, encoding, step):
    text = io.StringIO()
    rows = [["prompt", other_column], *([prompt, "1"] for prompt in prompts)]
    csv.writer(text, delimiter=delimiter if other_column else ",").writerows(
        row[::step] if other_column else row[:1] for row in rows
    )
    (folder / "table.csv").write_bytes(text.getvalue().encode(encoding))

    assert list(table_prompts(folder / "table.csv")) == prompts


@QUICK
@given(PROMPTS, st.sampled_from([None, 0, 2]), st.booleans(), ENCODINGS)
def test_json_is_read_back(folder, prompts, indent, is_array, encoding):
    rows = [{"prompt": prompt} for prompt in prompts]
    texts = [json.dumps(value, indent=indent, ensure_ascii=False) for value in ([rows] if is_array else rows)]
    (folder / "rows").write_bytes("\n".join(texts).encode(encoding))

    assert [row.turns[0] for row in load_conversations([folder / "rows"], None, None)] == prompts


@QUICK
@given(CONTENTS, st.sampled_from(["txt", "json", "csv", "tsv"]))
@example(b'[{"prompt": "Hi", "image": "\\u0000"}]', "json")
@example(b"[" * 5000, "json")
@example(b'{"prompt": "Hi", "id": %s}' % (b"9" * 5000), "json")
@example(b'sep="\nprompt\nHi', "csv")
def test_anything_is_read_as_text_or_refused_by_name(folder, content, suffix):
    path = folder / f"any.{suffix}"
    path.write_bytes(content)
    for read in (
        lambda path: [getattr(prompt, "question", prompt) for prompt in PromptFile(path)],
        lambda path: [turn for row in load_conversations([path], None, None) for turn in row.turns],
    ):
        try:
            assert all(isinstance(text, str) for text in read(path))
        except SetupError as error:
            assert str(path) in str(error)
