"""Whatever the settings file or `--set` holds, it loads or is refused in one line."""

import argparse
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftline.cli import serve
from draftline.config import Settings
from draftline.errors import SetupError

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
NAMES = st.sampled_from([f"{table}.{name}".lstrip(".") for name, table in Settings._homes().items()])
ODD_TEXTS = ["", "\0", "~nobody-here/x", "x" * 5000, "a\nb", "cuda:0\n", "a:b.py:c"]
ODD_VALUES = ["nan", "-inf", "1e400", "9" * 5000, "1979-05-27", "07:32:00", "[" * 2000 + "]" * 2000]
SCALARS = st.one_of(
    st.sampled_from(ODD_VALUES),
    (st.sampled_from(ODD_TEXTS) | st.text(max_size=8) | st.integers() | st.booleans() | st.floats(-2, 2)).map(
        lambda value: json.dumps(value, ensure_ascii=False)
    ),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]") | inner.map("{{a={}}}".format),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("settings") / "draftline.toml"


@pytest.fixture(scope="module")
def parser():
    serve.add_arguments(parser := argparse.ArgumentParser())
    return parser


def check(parser, *arguments):
    try:
        loaded = serve.settings_from(parser.parse_args(arguments))
    except SetupError as error:
        assert len(str(error).split("\n")) == 1
    else:  # The models' processes must get what the launcher read.
        assert as_text(Settings.model_validate_json(loaded.model_dump_json(exclude_unset=True))) == as_text(loaded)


def as_text(loaded):
    """NaN does not equal itself, and a date among a factory's options arrives as its text."""
    return json.dumps(loaded.model_dump(), default=str)


@QUICK
@given(st.dictionaries(NAMES, VALUES, min_size=1, max_size=2))
@example({"model": '"~nobody-here/x"'})
@example({"model": f'"{"x" * 5000}"'})
@example({"vision.tower_options": "{a=inf}"})
@example({"image_size": "9" * 5000})
@example({"server.triton_args": "[" * 2000 + "]" * 2000})
def test_any_values_in_the_file(parser, file, values):
    file.write_text("".join(f"{name} = {value}\n" for name, value in values.items()))
    check(parser, f"--config={file}")


@QUICK
@given(st.binary(max_size=30) | st.text("[]{}=.,\"'#\n\\ amodel1", max_size=30).map(str.encode))
def test_any_bytes_in_the_file(parser, file, content):
    file.write_bytes(content)
    check(parser, f"--config={file}")


@QUICK
@given(NAMES | st.text(".amodel", max_size=8), VALUES | st.sampled_from([*ODD_TEXTS, "\udcff", "1\nb = 2"]))
@example("model", "\udcff")
def test_any_assignment(parser, name, value):
    check(parser, f"--set={name}={value}")
