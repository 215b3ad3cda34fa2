"""Of a folder's weight files, those that transformers would read win."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftline.errors import SetupError
from draftline.models import checkpoint
from draftline.models.checkpoint import Checkpoint
from draftline.textfiles import read_json
from tests.support.tiny_models import save_tiny_model
from tests.support.tiny_vision import write_json

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
BIN_SHARDS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
INDEX, BIN_INDEX = "model.safetensors.index.json", "pytorch_model.bin.index.json"
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64)}


@pytest.fixture
def tensors(tmp_path):
    """Of a model whose folder lacks only its weights."""
    save_tiny_model(tmp_path)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    return stored


def save(folder, tensors, files, index=None):
    places = {name: files[number % len(files)] for number, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        torch.save(part, folder / file) if file.endswith(".bin") else save_file(part, folder / file, {"format": "pt"})
    if index:
        write_json(folder / index, {"metadata": {}, "weight_map": places})


def assert_holds(folder, tensors):
    torch.testing.assert_close(Checkpoint(str(folder)).under(""), dict(tensors), atol=0, rtol=0)


def assert_as_transformers(folder):
    assert_holds(folder, AutoModelForCausalLM.from_pretrained(folder).state_dict())


def test_a_stale_index_does_not_block_good_weights(tmp_path, tensors, caplog):
    save(tmp_path, tensors, ["model.safetensors"])
    write_json(tmp_path / INDEX, {"weight_map": dict(zip(tensors, SHARDS, strict=False))})
    assert_as_transformers(tmp_path)
    assert INDEX in caplog.text


def test_a_missing_shard_is_named(tmp_path, tensors):
    save(tmp_path, tensors, SHARDS, INDEX)
    (tmp_path / SHARDS[1]).unlink()
    with pytest.raises(SetupError, match=f"{SHARDS[1]}; download it again"):
        Checkpoint(str(tmp_path)).keys()


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        ((["model.safetensors"],), (["model_old.safetensors"],)),
        ((["model.safetensors"],), (SHARDS, INDEX)),
        ((SHARDS, INDEX), (["pytorch_model.bin"],)),
        ((["pytorch_model.bin"],), (["pytorch_model_old.bin"],)),
        ((["pytorch_model.bin"],), (["backup.safetensors"],)),
        ((BIN_SHARDS, BIN_INDEX), (["pytorch_model_old.bin"],)),
    ],
)
def test_another_copy_is_skipped_and_logged(tmp_path, tensors, caplog, winner, loser):
    save(tmp_path, tensors, *winner)
    save(tmp_path, {name: tensor + 1 for name, tensor in tensors.items()}, *loser)
    assert_as_transformers(tmp_path)
    assert all(file in caplog.text for file in loser[0])


def test_the_config_may_name_the_weights(tmp_path, tensors):
    save(tmp_path, tensors, ["tuned.safetensors"])
    save(tmp_path, {name: tensor + 1 for name, tensor in tensors.items()}, ["model.safetensors"])
    config = read_json(tmp_path / "config.json")
    write_json(tmp_path / "config.json", config | {"transformers_weights": "tuned.safetensors"})
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("value_head.safetensors", VALUE_HEAD),
        ("consolidated.safetensors", ["tok_embeddings.weight", "norm.weight", "vision_encoder.ln_pre.weight"]),
    ],
)
def test_tensors_of_something_else_are_skipped_and_logged(tmp_path, tensors, caplog, file, names):
    save(tmp_path, tensors, ["pytorch_model.bin"])
    save(tmp_path, {name: torch.ones(2) for name in names}, [file])
    assert_as_transformers(tmp_path)
    assert file in caplog.text


def test_a_spare_file_that_was_never_downloaded_does_no_harm(tmp_path, tensors, caplog):
    save(tmp_path, tensors, SHARDS, INDEX)
    (tmp_path / "consolidated.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_as_transformers(tmp_path)
    assert "consolidated.safetensors" in caplog.text


@pytest.mark.parametrize(
    "files", [SHARDS, BIN_SHARDS, ["a.safetensors", "b.safetensors"], ["model.safetensors", "model_2.safetensors"]]
)
def test_shards_need_no_index(tmp_path, tensors, caplog, files):
    save(tmp_path, tensors, files)
    assert_holds(tmp_path, tensors)
    assert not caplog.messages


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.mtp_layers.0.input_proj.weight", "visual.merger.norm.weight"])
@pytest.mark.parametrize("repeated", [{}, {"model.norm.weight": torch.zeros(64)}])
def test_a_file_may_add_mtp_or_vision_tensors(tmp_path, tensors, name, repeated):
    save(tmp_path, tensors, ["model.safetensors"])
    save(tmp_path, {name: torch.ones(2)} | repeated, ["with_more.safetensors"])
    assert_holds(tmp_path, tensors | {name: torch.ones(2)})


def test_a_value_head_does_not_keep_the_weights_from_being_downloaded(tmp_path, tensors, monkeypatch):
    def download(_repo_id, allow_patterns, **_options):
        if "*.safetensors" in allow_patterns:
            save(tmp_path, VALUE_HEAD, ["value_head.safetensors"])
        elif "pytorch_model*.bin" in allow_patterns:
            save(tmp_path, tensors, ["pytorch_model.bin"])
        return tmp_path

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    assert_holds("someone/with-a-value-head", tensors)


def test_the_old_pytorch_format_is_read_for_tensors_only(tmp_path, tensors):
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_as_transformers(tmp_path)
    torch.save(tensors | {"folder": tmp_path}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(SetupError, match="Weights only load failed"):
        Checkpoint(str(tmp_path)).keys()


def test_a_file_that_may_not_be_read_is_not_called_damaged(tmp_path, tensors, monkeypatch):
    save(tmp_path, tensors, ["model.safetensors"])
    monkeypatch.setattr("os.access", lambda *_: False)  # Root may read any file.
    with pytest.raises(SetupError, match=r"model\.safetensors: this user has no permission"):
        Checkpoint(str(tmp_path)).keys()
