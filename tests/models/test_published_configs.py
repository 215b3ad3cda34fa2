"""Every published config in ../shared gets the verdict that a start bears out."""

import re

import pytest

from draftline.config import Settings
from draftline.errors import SetupError
from draftline.inspection import inspect_model
from draftline.kernels.records import PAGE
from draftline.textfiles import read_json
from scripts.benchmarks.checkpoints import write_language_model
from tests.support.engine import random_ids, run, start_engine
from tests.support.tiny_tokenizers import byte_level_tokenizer
from tests.support.tiny_vision import write_json

SUPPORTED = {
    # The path, then the published size: billions of parameters, and KiB of cache for a token in 16 bits.
    "OpenGVLab--InternVL2-4B": ("native", 4.15, 384),
    "Qwen--Qwen-14B-Chat": ("native", 14.17, 800),
    "Qwen--Qwen2-VL-2B-Instruct": ("native", 2.21, 28),
    "Qwen--Qwen2.5-VL-3B-Instruct": ("native", 3.75, 36),
    "Qwen--Qwen3-30B-A3B": ("native", 30.53, 96),
    "Qwen--Qwen3-VL-30B-A3B-Instruct": ("native", 31.07, 96),
    "Qwen--Qwen3.5-0.8B": ("native", 0.85, 12),
    "Qwen--Qwen3.5-9B": ("native", 9.41, 32),
    "Qwen--Qwen3.5-27B": ("native", 27.36, 64),
    "Qwen--Qwen3.5-35B-A3B": ("native", 35.11, 20),
    "Qwen--Qwen3.6-27B": ("native", 27.36, 64),
    "google--gemma-3-4b-it": ("native", 4.30, 136),
    "google--gemma-3-27b-it": ("native", 27.43, 496),
    "google--gemma-4-26B-A4B": ("native", 25.81, 220),
    "google--gemma-4-31B-it": ("native", 31.27, 880),
    "ibm-granite--granite-3.1-1b-a400m-instruct": ("native", 1.33, 48),
    "zai-org--GLM-4.7-Flash": ("native", 29.94, 52.875),
}
QUANTISED = {
    # The format, whether it stays packed on a GPU, and the language model's gigabytes there.
    "Qwen--Qwen3-30B-A3B-FP8": ("FP8", True, 31.6),
    "Qwen--Qwen3-30B-A3B-GPTQ-Int4": ("INT4", True, 16.7),
    "Qwen--Qwen3-32B-FP8": ("FP8", True, 34.8),
    "Qwen--Qwen3-4B-AWQ": ("INT4", True, 2.7),
    "Qwen--Qwen3.5-122B-A10B-FP8": ("FP8", True, 125.6),
    "deepseek-ai--DeepSeek-V3": ("FP8", True, 684.4),
    "ibm-granite--granite-3.3-8b-instruct-FP8": ("FP8", False, 16.3),
    "moonshotai--Kimi-K2.5": ("INT4", True, 594.2),
}
REFUSED = {
    "NVFP4": "quantised with modelopt .*NVFP4",
    "gemma-4-E2B": "'gemma4_text'.*its layers look up",
}


def folder_with(config, folder):
    folder.mkdir()
    write_json(folder / "config.json", config)
    return folder


def inspect(folder):
    return inspect_model(Settings(model=str(folder), dtype="bfloat16"))


@pytest.mark.slow
def test_the_others_are_refused_by_name_as_at_a_start(shared, tmp_path):
    files = [file for file in (shared / "data/configs").glob("*.json") if file.stem not in SUPPORTED | QUANTISED]
    assert files
    for file in files:
        folder = folder_with(read_json(file), tmp_path / file.stem)
        report = inspect(folder)
        expected = next(reason for pattern, reason in REFUSED.items() if re.search(pattern, file.stem))
        assert not report.supported and re.search(expected, report.reason), report
        byte_level_tokenizer().save_pretrained(folder)
        with pytest.raises(SetupError) as refusal:
            start_engine(folder, engine__random_weights=True)
        assert str(refusal.value) == report.reason


@pytest.mark.slow
@pytest.mark.parametrize("name", SUPPORTED)
def test_a_supported_one_has_its_published_size_and_starts(shared, tmp_path, name):
    config = read_json(shared / "data/configs" / f"{name}.json")
    report = inspect(folder_with(config, tmp_path / name))
    billions = round((report.weight_bytes + report.vision_weight_bytes) / 2e9, 2)
    token_kib = (report.kv_bytes_per_token + report.sliding_kv_bytes_per_token) / 1024
    assert (report.path, billions, token_kib) == SUPPORTED[name]
    assert report.exact == (report.path == "native")

    folder = folder_with(cut(config), tmp_path / f"{name}-cut")
    report = inspect(folder)
    byte_level_tokenizer().save_pretrained(folder)
    with start_engine(folder, "auto", dtype="bfloat16", engine__random_weights=True, engine__kv_cache_gib=4) as engine:
        assert len(run(engine, random_ids(5), 2).ids) == 2
        assert engine.parts.target.cache_cost().block_bytes == report.kv_bytes_per_token * PAGE
        assert engine.parts.choice.kind == report.drafter
        assert engine.parts.state.config.max_context == report.max_context


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_one_is_reported_as_packed_and_starts(shared, tmp_path, name):
    config = read_json(shared / "data/configs" / f"{name}.json")
    settings = {"target_device": "cuda", "vision": {"enabled": False}}
    report = inspect_model(Settings(model=str(folder_with(config, tmp_path / name)), **settings))
    assert report.supported, report.reason
    assert (report.quantisation, report.stays_packed, round(report.weight_bytes / 1e9, 1)) == QUANTISED[name]

    text = cut(config).get("text_config", config)
    if "first_k_dense_replace" in text:
        text |= {"first_k_dense_replace": 1, "n_routed_experts": 16, "hidden_size": 256}
    folder = folder_with(config, tmp_path / "cut")
    byte_level_tokenizer().save_pretrained(folder)
    with start_engine(folder, dtype="bfloat16", engine__random_weights=True, vision__enabled=False) as engine:
        assert len(run(engine, random_ids(5), 2).ids) == 2


@pytest.mark.slow
def test_the_benchmark_times_a_hybrids_language_model_with_its_mtp_layer(shared, tmp_path):
    config = cut(read_json(shared / "data/configs/Qwen--Qwen3.5-0.8B.json"))
    config["text_config"]["mtp_num_hidden_layers"] = 1
    byte_level_tokenizer().save_pretrained(folder_with(config, tmp_path / "published"))

    folder = write_language_model(tmp_path / "shape", tmp_path / "published/config.json", tmp_path / "published")

    assert read_json(folder / "config.json")["architectures"] == ["Qwen3_5ForCausalLM"]
    with start_engine(folder, "auto", dtype="bfloat16", engine__random_weights=True) as engine:
        assert engine.parts.choice.head.format == "qwen"
        assert run(engine, random_ids(5), 6, num_draft_tokens=3).usage.draft_tokens


def cut(config):
    """Two layers with the published attention, and as little else as will do."""
    text = config.get("text_config") or config.get("llm_config") or config
    most = {"num_hidden_layers": 2, "intermediate_size": 256, "moe_intermediate_size": 32}
    most["shared_expert_intermediate_size"] = 32
    if "linear_attention" in text.get("layer_types", ()):
        text["layer_types"] = ["linear_attention", "full_attention"]
    elif config["model_type"].startswith("gemma"):
        text["layer_types"] = ["sliding_attention", "full_attention"]
    most |= {"mtp_num_hidden_layers": 0, "num_nextn_predict_layers": 0}  # Random weights have no MTP layer.
    most |= dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 8)
    text |= {key: size for key, size in most.items() if key in text} | {"vocab_size": 512, "pad_token_id": 0}
    return config
