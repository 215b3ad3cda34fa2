"""What `draftline inspect` says from configs is true of a start."""

import json
import shutil
from fnmatch import fnmatch

import pytest
import torch
import transformers

from draftline.cli import main
from draftline.config import Settings
from draftline.errors import SetupError
from draftline.inspection import inspect_model
from draftline.kernels.records import PAGE
from draftline.launch.checks import check_models
from draftline.models import checkpoint
from draftline.models.transformers_backend.decoder import TransformersDecoder
from draftline.prompts.fuser import Fuser
from tests.support.engine import run, start_engine
from tests.support.server import free_ports
from tests.support.tiny_blocks import VARIANTS, TinyBlocks
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import oracle_ids, save_tiny_model
from tests.support.tiny_vision import tiny, write_json


def inspect(model, **settings):
    return inspect_model(Settings(model=str(model), **{"target_device": "cpu"} | settings))


def configs_of(folder):
    """A copy without the weights."""
    copy = folder.with_name(f"{folder.name}-configs")
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))


def cache_bytes(stage):
    return stage.cache_cost().block_bytes // PAGE


@pytest.mark.parametrize(("model_type", "path"), [("qwen3", "native"), ("gpt2", "transformers")])
def test_the_json_agrees_with_the_engine(tmp_path, capsys, model_type, path):
    target, draft = tmp_path / "target", tmp_path / "draft"
    models = save_tiny_model(target, model_type), save_tiny_model(draft, tie_word_embeddings=True, head_dim=8)
    flags = ["--draft", str(configs_of(draft)), "--target-device", "cpu", "--json"]
    assert main(["inspect", str(configs_of(target)), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("supported", "exact", "path", "drafter")] == [True, path == "native", path, "model"]
    assert [report["weight_bytes"], report["draft_weight_bytes"]] == [4 * model.num_parameters() for model in models]
    with start_engine(target, draft) as engine:
        assert report["max_context"] == engine.max_context
        assert report["kv_bytes_per_token"] == cache_bytes(engine.parts.target)
        assert report["draft_kv_bytes_per_token"] == cache_bytes(engine.parts.drafter)


@pytest.mark.parametrize("style", ["mimo", "eagle3", "draftline", "z-lab DFlash 2"])
def test_a_head_is_known_with_and_without_its_weights(tmp_path, style):
    target = tmp_path / "target"
    model = save_tiny_model(target, num_hidden_layers=6)
    head = TinyBlocks(VARIANTS[style], model) if style in VARIANTS else TinyHead(style, model)
    draft = head.save(target, tmp_path / "head")
    seen = inspect(target, draft=draft)
    assert seen.draft_weight_bytes == 4 * sum(tensor.numel() for tensor in head.weights.values())
    configs = configs_of(target)
    if draft == "mtp":
        assert "holds no MTP modules" in inspect(configs, draft=draft).reason
        write_json(configs / "model.safetensors.index.json", {"weight_map": dict.fromkeys(head.weights, "absent")})
    unseen = inspect(configs, draft="auto" if draft == "mtp" else str(configs_of(tmp_path / "head")))
    with start_engine(target, draft) as engine:
        for report in (seen, unseen):
            assert (report.drafter, report.draft_kv_bytes_per_token) == ("head", cache_bytes(engine.parts.drafter))


def test_a_draft_model_of_one_layer_is_not_refused_as_a_head_that_does_not_fit(tmp_path):
    save_tiny_model(tmp_path / "draft", num_hidden_layers=1, hidden_size=32)
    assert inspect(tiny("byte_level").folder, draft=str(configs_of(tmp_path / "draft"))).drafter == "model"


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_a_vision_models_parts_add_up(name, capsys):
    report = inspect(tiny(name).folder, target_device="cuda:7")
    assert report.images and report.vision_weight_bytes
    assert report.weight_bytes + report.vision_weight_bytes == 2 * tiny(name).model.num_parameters()
    assert main(["inspect", str(tiny(name).folder), "--dtype", "float16"]) == 0
    assert "Each token  model 0.4 KiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        ({"model_type": "qwen3_next"}, {}, "it has linear_attention layers"),
        ({"model_type": "gemma2", "num_hidden_layers": 2}, {}, "its attention scores are capped"),
        ({"model_type": "bert"}, {}, "its tokens see those after them"),
        ({"model_type": "bloom"}, {}, "none that transformers can exchange"),
        ({"model_type": "resnet"}, {}, "it is no language model"),
        ({"model_type": "llama", "hidden_size": "wide"}, {}, "hidden_size"),
        ({"model_type": "llama", "rope_scaling": {"type": "wavy"}}, {}, "unknown RoPE scaling 'wavy'"),
        ({"model_type": "llama"}, {"engine": {"max_context": 10**6}}, "attends to at most 2048"),
        ({"model_type": "gpt2"}, {"draft": "mtp"}, "holds no MTP modules"),
        ([], {}, "must hold a JSON object"),
    ],
)
def test_a_refusal_says_why(tmp_path, config, settings, reason):
    write_json(tmp_path / "config.json", config)
    report = inspect(tmp_path, **settings)
    assert (report.supported, report.exact) == (False, False)
    assert reason in report.reason


@pytest.mark.parametrize("role", ["model", "draft"])
def test_serve_refuses_as_inspect_does_and_asks_for_no_weights(tmp_path, monkeypatch, capsys, role):
    def download(_repo_id, allow_patterns, **_options):
        assert not any(fnmatch(file, pattern) for pattern in allow_patterns for file in ("model.safetensors", "a.bin"))
        return tmp_path

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    monkeypatch.setattr("draftline.launch.supervisor.check_host", lambda _: None)
    write_json(tmp_path / "config.json", {"model_type": "qwen3_next"})
    arguments = ["someone/hybrid"] if role == "model" else [str(tiny("byte_level").folder), "--draft", "someone/hybrid"]
    assert main(["inspect", *arguments]) == 1
    reason = capsys.readouterr().out.partition("is not supported: ")[2].strip()
    assert "linear_attention" in reason
    assert main(["serve", *arguments, "--metrics-port", str(free_ports(1)[0])]) == 1
    assert reason in capsys.readouterr().err


def test_serve_refuses_an_unbuilt_adapter_beside_weights_that_are_here(tmp_path):
    save_tiny_model(tmp_path)
    check_models(Settings(model=str(tmp_path)))
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA", "use_dora": True})
    with pytest.raises(SetupError, match="use_dora"):
        check_models(Settings(model=str(tmp_path)))


@pytest.mark.parametrize("model_type", ["gpt2", "gemma"])
def test_transformers_forward_loads_once_in_the_dtype_asked_for(tmp_path, monkeypatch, model_type):
    model, loads, load = save_tiny_model(tmp_path, model_type), [], transformers.AutoModelForCausalLM.from_pretrained

    def noting(*arguments, **options):
        loads.append(options["dtype"])
        return load(*arguments, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", noting)
    with start_engine(tmp_path, dtype="bfloat16") as engine:
        Fuser(engine.settings)
        assert run(engine, [5, 6, 7], 1).ids == oracle_ids(model, [5, 6, 7], 1)
    assert loads == [torch.bfloat16]


def test_the_proof_of_paged_attention_is_as_strict_in_16_bits(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "granite")
    logits = TransformersDecoder.logits
    monkeypatch.setattr(TransformersDecoder, "logits", lambda *arguments: logits(*arguments) * 1.004)
    with pytest.raises(SetupError, match="its logits change"):
        start_engine(tmp_path, dtype="bfloat16")


def test_a_file_is_told_from_a_missing_folder(tmp_path):
    (file := tmp_path / "config.json").write_text("{}")

    assert "is a file; give the folder" in inspect_model(Settings(model=str(file))).reason
    assert "does not exist" in inspect_model(Settings(model=str(tmp_path / "missing"))).reason
