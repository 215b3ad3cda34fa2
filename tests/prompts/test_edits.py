import pytest
import torch
from safetensors.torch import save_file

from draftline.errors import InvalidRequest, SetupError
from draftline.kernels.cpu.rows import edit_rows
from draftline.prompts.edits import EditResolver
from tests.support.tiny_vision import HIDDEN, VOCAB, tiny

ids = torch.tensor


def rows(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None].repeat(1, HIDDEN)


def edited(edits, count=7):
    """The first column of a table whose row i is all i, after the edits."""
    table = rows(*range(count))
    return edit_rows(table, torch.arange(count), edits.ids, edits.rows, edits.keep)[:, 0].tolist()


@pytest.fixture
def resolver(tmp_path):
    return EditResolver(tiny("byte_level").settings(embeddings={"overlay_dir": str(tmp_path), "max_edit_rows": 6}))


def test_nothing_to_edit_is_none(resolver):
    assert resolver.resolve(None, None, None, None, None) is None
    assert resolver.resolve("", ids([]), torch.empty(0, HIDDEN), None, None) is None


def test_request_rows_are_laid_over_the_overlay_and_leave_it_unchanged(resolver, tmp_path):
    overlay = {"override_ids": ids([2, 1]), "override_rows": rows(20, 10).bfloat16()}
    save_file(overlay | {"add_ids": ids([4, 3, 2]), "add_rows": rows(0.5, 0.5, 0.5)}, tmp_path / "calm.safetensors")

    edits = resolver.resolve("calm", ids([5, 3]), rows(50, 30), ids([1, 4, 5, 6]), rows(100, 100, 100, 100))

    assert edited(edits) == [0, 110, 20.5, 30, 104.5, 150, 106]
    assert edited(resolver.resolve("calm")) == [0, 10, 20.5, 3.5, 4.5, 5, 6]


def test_a_changed_overlay_is_read_again_and_the_old_version_stays_whole(resolver, tmp_path):
    path = tmp_path / "calm.safetensors"
    save_file({"add_ids": ids([1]), "add_rows": rows(10)}, path)
    old = resolver.resolve("calm")
    assert resolver.resolve("calm") is old

    save_file({"add_ids": ids([1]), "add_rows": rows(20)}, path)
    new = resolver.resolve("calm")

    assert (edited(old, 2), edited(new, 2)) == ([0, 11], [0, 21])
    assert old.digest != new.digest
    path.unlink()
    with pytest.raises(InvalidRequest, match="got 'calm'"):
        resolver.resolve("calm")


@pytest.mark.parametrize("name", ["../calm", "/calm", "sub/calm", "sub\\calm", ".calm", "calm\n", "a\0", "a" * 300])
def test_an_overlay_name_is_never_a_path(resolver, name):
    with pytest.raises(InvalidRequest, match="not a path"):
        resolver.resolve(name)


def test_unknown_and_broken_overlays_are_named(resolver, tmp_path):
    save_file({"weight": rows(1)}, tmp_path / "odd.safetensors")
    save_file({"add_ids": ids([1]), "add_rows": torch.ones(1, 3)}, tmp_path / "narrow.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0")
    for name, message in {
        "calm": r"one of \['cut', 'narrow', 'odd'\], got 'calm'",
        "odd": r"'odd' cannot be used: .* got \['weight'\]",
        "narrow": r"add_rows must have shape \[1, 64\], got \[1, 3\]",
        "cut": "'cut' cannot be used",
    }.items():
        with pytest.raises(InvalidRequest, match=message):
            resolver.resolve(name)


def test_overlays_need_a_folder(tmp_path):
    with pytest.raises(InvalidRequest, match=r"no embeddings\.overlay_dir"):
        EditResolver(tiny("byte_level").settings()).resolve("calm")
    with pytest.raises(SetupError, match="must be a folder"):
        EditResolver(tiny("byte_level").settings(embeddings={"overlay_dir": str(tmp_path / "missing")}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ids([1]), None), "embedding_override_ids and embedding_override_rows come together"),
        ((ids([1, 2]), rows(1)), r"embedding_override_rows must have shape \[2, 64\], got \[1, 64\]"),
        ((ids([VOCAB]), rows(1)), f"between 0 and {VOCAB - 1}, got {VOCAB}"),
        ((ids([4, 4]), rows(1, 2)), "got 4 2 times"),
        ((None, None, ids([1]), rows(torch.nan)), "embedding_add_rows .* got nan"),
        ((ids([0, 1, 2, 3]), rows(0, 0, 0, 0), ids([4, 5, 6]), rows(0, 0, 0)), r"7 rows .*max_edit_rows \(6\)"),
    ],
)
def test_bad_rows_are_named(resolver, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        resolver.resolve(None, *arguments)
