"""An adapter as the model, and adapters that are refused."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.inspection import inspect_model
from draftline.models import checkpoint
from draftline.models.checkpoint import Checkpoint
from draftline.models.files.downloads import download_checkpoints
from tests.support.engine import random_ids, run, start_engine
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import oracle_ids, save_tiny_model
from tests.support.tiny_tokenizers import byte_level_tokenizer
from tests.support.tiny_vision import tiny, write_json

PROMPT = random_ids(20)
KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    model = save_tiny_model(root / "base")
    expected = oracle_ids(save_adapter(model, root / "adapters/good"), PROMPT)
    configure(root / "adapters/good", base_model_name_or_path=str(root / "base"))
    with start_engine(root / "base", lora__adapter_dir=str(root / "adapters"), lora__max_rank=8) as engine:
        folders = {"base": root / "base", "adapters": root / "adapters", "good": root / "adapters/good"}
        yield SimpleNamespace(model=model, expected=expected, engine=engine, **folders)


def configure(folder, **changes):
    file = folder / "adapter_config.json"
    write_json(file, json.loads(file.read_text()) | changes)


def copy_of(made, folder, **changes):
    shutil.copytree(made.good, folder, dirs_exist_ok=True)
    configure(folder, **changes)
    return folder


def test_the_model_may_be_an_adapter_of_any_rank_with_its_own_template(made, tmp_path):
    oracle, tokenizer = save_adapter(made.model, tmp_path, r=70, lora_alpha=30), byte_level_tokenizer()
    configure(tmp_path, base_model_name_or_path=str(made.base))
    write_json(tmp_path / "config.json", {"quantization_config": {"load_in_4bit": True}})  # As after QLoRA.
    tokenizer.chat_template = "{% for message in messages %}Ahoy {{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    assert inspect_model(Settings(model=str(tmp_path), target_device="cpu")).exact
    with start_engine(tmp_path, lora__adapter_dir=str(made.adapters)) as engine:
        assert run(engine, PROMPT).ids == oracle_ids(oracle, PROMPT)
        assert run(engine, PROMPT, lora="good").ids == made.expected
        assert engine.tokenizer.template_source == tokenizer.chat_template


def test_an_adapter_beside_its_base_is_applied(made, tmp_path, caplog):
    shutil.copytree(made.base, copy_of(made, tmp_path, base_model_name_or_path="/the/trainers/own"), dirs_exist_ok=True)
    with start_engine(tmp_path) as engine:
        assert run(engine, PROMPT).ids == made.expected != oracle_ids(made.model, PROMPT)
    assert "skipped" not in caplog.text


@pytest.fixture
def hub(made, tmp_path, monkeypatch):
    """Holds the base. Returns a function that adds an adapter for it, and the list of files fetched."""
    repositories, fetched = {f"someone/base-{tmp_path.name}": made.base}, []

    def download(repo_id, allow_patterns, **_options):
        (snapshot := tmp_path / "cache" / repo_id).mkdir(parents=True, exist_ok=True)
        for file in repositories[repo_id].iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                fetched.append(shutil.copy(file, snapshot))
        return snapshot

    def publish(**changes):
        changes["base_model_name_or_path"] = next(iter(repositories))
        repositories[name := f"someone/adapter-{tmp_path.name}"] = copy_of(made, tmp_path / "adapter", **changes)
        return name

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    return publish, fetched


@pytest.mark.parametrize("is_local", [False, True])
def test_an_adapters_base_is_downloaded(made, hub, tmp_path, is_local):
    publish, fetched = hub
    name = [publish(), str(tmp_path / "adapter")][is_local]
    assert download_checkpoints(Settings(model=name))
    assert any(file.endswith("/model.safetensors") for file in fetched)
    with start_engine(name) as engine:
        assert run(engine, PROMPT).ids == made.expected


UNBUILT = {
    "use_dora": True,
    "modules_to_save": ["lm_head"],
    "bias": "lora_only",
    "lora_bias": True,
    "target_parameters": ["mlp.experts.down_proj"],
    "layer_replication": [[0, 2], [1, 2]],
    "alora_invocation_tokens": [1, 2],
    "trainable_token_indices": [5],
    "fan_in_fan_out": True,
    "init_lora_weights": "pissa_niter_4",
    "peft_type": "IA3",
    "an_option_of_next_year": 2,
}


@pytest.mark.parametrize("key", UNBUILT)
def test_an_option_that_is_not_built_is_named_before_any_weights_are_fetched(made, hub, key):
    publish, fetched = hub
    with pytest.raises(SetupError, match=f"has {key} = .*not built"):
        Checkpoint(publish(**{key: UNBUILT[key]}))
    assert all(file.endswith(".json") for file in fetched)
    with pytest.raises(InvalidRequest, match=f"of lora 'bad' has {key} = "):
        run(made.engine, PROMPT, lora=copy_of(made, made.adapters / "bad", **{key: UNBUILT[key]}).name)


def with_tensors(changes):
    def spoil(folder):
        tensors = load_file(folder / "adapter_model.safetensors") | changes
        save_file({k: v for k, v in tensors.items() if v is not None}, folder / "adapter_model.safetensors")

    return spoil


SPOILERS = {
    "cannot be applied: .*lm_head.lora_A": with_tensors({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 64)}),
    "cannot be applied: .*lora_embedding_A": with_tensors(
        {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 9)}
    ),
    r"cannot be applied: .*layers\.2\.": with_tensors({KEY.format("A").replace(".0.", ".2."): torch.ones(4, 64)}),
    "cannot be applied: base_model.model.model.layers": with_tensors(
        {KEY.format("A").replace("model.layers", "layers"): torch.ones(4, 64)}
    ),
    "lacks lora_B of model.layers.0.self_attn.q_proj": with_tensors({KEY.format("B"): None}),
    r"does not fit .* A \[4, 65\]": with_tensors({KEY.format("A"): torch.ones(4, 65)}),
    r"does not fit .* B \[65, 4\]": with_tensors({KEY.format("B"): torch.ones(65, 4)}),
    "not finite": with_tensors({KEY.format("B"): torch.full((64, 4), torch.nan)}),
    "quantised adapters": with_tensors({KEY.format("B"): torch.ones(64, 4, dtype=torch.int8)}),
    "holds no tensors": lambda folder: save_file({}, folder / "adapter_model.safetensors"),
    "its rank is 5": lambda folder: configure(folder, r=5),
    r"rank 9, above lora\.max_rank \(8\)": lambda folder: configure(folder, r=9),
    "k_proj, which its adapter_config.json does not": lambda folder: configure(folder, target_modules=["q_proj"]),
    r"0\.self_attn\.q_proj, which": lambda folder: configure(
        folder, target_modules=["q_proj"], layers_to_transform=[1]
    ),
    "lora_alpha: Input should be": lambda folder: configure(folder, lora_alpha="high"),
    "is no regular expression": lambda folder: configure(folder, rank_pattern={"(": 4}),
    "cannot read an adapter from spoilt/": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"half"),
    "but no adapter_model.safetensors": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "not valid JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "non_lora_trainables.bin": lambda folder: (folder / "non_lora_trainables.bin").touch(),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_spoilt_adapter_is_refused_until_it_is_mended(made, message):
    SPOILERS[message](folder := copy_of(made, made.adapters / "spoilt"))
    with pytest.raises(InvalidRequest, match=message):
        run(made.engine, PROMPT, lora="spoilt")
    shutil.rmtree(folder)
    assert run(made.engine, PROMPT, 4, lora=copy_of(made, folder).name).ids == made.expected[:4]


@pytest.mark.parametrize("name", ["../adapters/good", ".", "good/", "go\0od", "x" * 5000, ".hidden"])
def test_a_name_is_never_a_path(made, name):
    copy_of(made, made.adapters / ".hidden")
    with pytest.raises(InvalidRequest, match=r"lora must be one of \['[a-z]"):
        run(made.engine, PROMPT, lora=name)


def test_an_adapter_that_reaches_into_the_vision_tower_is_refused(tmp_path):
    vision = tiny("idefics3")
    save_adapter(vision.model, tmp_path, target_modules=["q_proj"])
    configure(tmp_path, base_model_name_or_path=str(vision.folder))
    with pytest.raises(SetupError, match=r"cannot be applied: \S*vision_model"):
        start_engine(tmp_path)


def test_an_adapter_is_refused_where_it_would_be_left_out(made, tmp_path):
    save_tiny_model(tmp_path / "granite", "granite")
    refused = {
        "which cannot be a drafter": {"model": made.base, "draft": made.good},
        "not built for model type 'granite'": {"model": tmp_path / "granite", "lora__adapter_dir": str(tmp_path)},
        "lora.adapter_dir must be a folder": {"model": made.base, "lora__adapter_dir": str(tmp_path / "missing")},
        "which cannot be a base": {"model": copy_of(made, tmp_path / "a", base_model_name_or_path=str(made.good))},
        "base of the adapter .* /gone does": {"model": copy_of(made, tmp_path / "b", base_model_name_or_path="/gone")},
        "no base_model_name_or_path": {"model": copy_of(made, tmp_path / "c", base_model_name_or_path=None)},
        "revision 'v2'": {"model": copy_of(made, tmp_path / "d", revision="v2")},
    }
    for message, settings in refused.items():
        with pytest.raises(SetupError, match=message):
            start_engine(**settings)
    with start_engine(made.base) as engine, pytest.raises(InvalidRequest, match=r"no lora\.adapter_dir"):
        run(engine, PROMPT, lora="good")
