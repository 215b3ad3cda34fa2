"""Adapters that peft wrote give `PeftModel`'s logits in each family, beside each other and beside the base."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftline.engine.request import Returns
from draftline.errors import InvalidRequest
from tests.models.published_layouts import write_internlm2, write_phi3, write_qwen
from tests.support.engine import random_ids, request, run, run_together, start_engine
from tests.support.quantised import quantise_folder
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_gemmas import GEMMAS, write_gemma
from tests.support.tiny_hybrids import write_hybrid
from tests.support.tiny_latents import write_latent
from tests.support.tiny_models import save_tiny_model
from tests.support.tiny_vision import tiny, write_json

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LATENT = r".*(q_proj|q_[ab]_proj|kv_a_proj_with_mqa|o_proj)"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": (save_tiny_model, "all-linear"),
    "qwen2, with biases": (lambda folder: save_tiny_model(folder, "qwen2"), "all-linear"),
    "qwen3, with norms of heads": (lambda folder: save_tiny_model(folder, "qwen3"), "all-linear"),
    "phi3, with stacks": (write_phi3, "all-linear"),
    "qwen3.5": (write_hybrid, "all-linear"),
    "granitemoe": (lambda folder: save_tiny_model(folder, "granitemoe", residual_multiplier=0.3, **EXPERTS), ATTENTION),
    "glm": (lambda folder: write_latent(folder, "glm4_moe_lite", rope_interleave=False), LATENT),
    "deepseek": (lambda folder: write_latent(folder, "deepseek_v3", q_lora_rank=None), LATENT),
}


def check_together(base, adapters, oracles, **settings):
    """`oracles` are by name, with the base under the empty one."""
    prompt, logits = random_ids(21), Returns(generation_logits=True)
    with start_engine(base, lora__adapter_dir=str(adapters), engine__max_batch_tokens=32, **settings) as engine:
        answers = run_together(engine, [request(prompt, 5, lora=name, returns=logits) for name in oracles])
    for answer, oracle in zip(answers, oracles.values(), strict=True):
        expected = oracle(input_ids=torch.tensor([prompt + answer.ids[:-1]])).logits[0, len(prompt) - 1 :]
        live = np.isfinite(answer.logits[0])
        np.testing.assert_allclose(answer.logits[:, live], expected[:, live], atol=1e-3)
    assert len({answer.logits[0, 1] for answer in answers}) == len(answers)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_equals_peft(tmp_path, family):
    write, targets = FAMILIES[family]
    model, adapters = write(tmp_path / "base"), tmp_path / "adapters"
    oracles = {
        "a": save_adapter(model, adapters / "a", target_modules=targets),
        "": model,
        "b": save_adapter(model, adapters / "b", 1, target_modules=targets, r=20, use_rslora=True, lora_alpha=2),
    }
    check_together(tmp_path / "base", adapters, oracles)


@pytest.mark.parametrize("name", GEMMAS)
def test_gemmas(tmp_path, name):
    """Gemma 4's full layers take their keys as values too."""
    model, *_ = write_gemma(tmp_path / "base", name)
    oracle = save_adapter(model, tmp_path / "adapters/a", target_modules=r".*language_model.*(attn|mlp)\.\w+_proj")
    check_together(tmp_path / "base", tmp_path / "adapters", {"a": oracle, "": model})


@pytest.mark.parametrize(("write", "form"), [(save_tiny_model, "awq"), (write_hybrid, "fp8 small blocks")])
def test_a_quantised_base_equals_peft_on_the_weights_that_it_means(tmp_path, write, form):
    write(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(quantise_folder(tmp_path / "base", form)).requires_grad_(False)
    oracles = {"a": save_adapter(model, tmp_path / "adapters/a"), "": model}
    check_together(tmp_path / "base", tmp_path / "adapters", oracles)


def test_peft_options_that_are_built(tmp_path):
    model, adapters = save_tiny_model(tmp_path / "base"), tmp_path / "adapters"
    configs = {
        "patterns": {"rank_pattern": {"k_proj": 17, r"1\.mlp\.up_proj": 2}, "alpha_pattern": {"v_proj": 15}},
        "some-layers": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": 1, "lora_dropout": 0.5},
        "excluded": {"exclude_modules": ["q_proj"], "init_lora_weights": "gaussian", "task_type": "CAUSAL_LM"},
    }
    oracles = {name: save_adapter(model, adapters / name, **config) for name, config in configs.items()}
    oracles["pickled"] = save_adapter(model, adapters / "pickled", seed=3)
    oracles["pickled"].save_pretrained(adapters / "pickled", safe_serialization=False)
    (adapters / "pickled/adapter_model.safetensors").unlink()
    check_together(tmp_path / "base", adapters, oracles)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl"])
def test_the_language_model_of_a_vision_model(tmp_path, name):
    vision = tiny(name)
    oracle = save_adapter(vision.model, tmp_path / "a", target_modules=r".*(text|language)_model.*_proj")
    check_together(vision.folder, tmp_path, {"a": oracle, "": vision.model})


def test_paths_from_before_transformers_moved_the_language_model(tmp_path):
    vision = tiny("llava")
    oracle = save_adapter(vision.model, tmp_path / "a", target_modules=r".*language_model.*_proj")
    file = tmp_path / "a/adapter_model.safetensors"
    older = {k.replace("model.language_model.", "language_model.model."): v for k, v in load_file(file).items()}
    assert older.keys() != load_file(file).keys()
    save_file(older, file)
    check_together(vision.folder, tmp_path, {"a": oracle})


def by_kv_head(parts):
    return torch.cat([part.unflatten(0, (2, -1)) for part in parts], dim=1).flatten(0, 1)


@pytest.mark.parametrize(
    ("write", "layers", "names", "stack"),
    [
        (write_qwen, "transformer.h", "attn.c_attn attn.c_proj mlp.w2 mlp.w1 mlp.c_proj", torch.cat),
        (
            write_internlm2,
            "language_model.model.layers",
            "attention.wqkv attention.wo feed_forward.w1 feed_forward.w3 feed_forward.w2",
            by_kv_head,
        ),
    ],
)
def test_families_that_transformers_lacks_equal_peft_on_their_twins(tmp_path, write, layers, names, stack):
    """Their one matrix for queries, keys and values has one A, so the twin's three get the same."""
    model, folder = write(tmp_path / "base"), tmp_path / "adapters/a"
    oracle, tensors = save_adapter(model, folder), {}
    for index, layer in enumerate(oracle.base_model.model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        groups = (
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.o_proj],
            *zip([mlp.gate_proj, mlp.up_proj, mlp.down_proj]),
        )
        for name, group in zip(names.split(), groups, strict=True):
            for module in group:
                module.lora_A["default"] = group[0].lora_A["default"]
            path = f"base_model.model.{layers}.{index}.{name}"
            tensors[f"{path}.lora_A.weight"] = group[0].lora_A["default"].weight
            tensors[f"{path}.lora_B.weight"] = stack([module.lora_B["default"].weight for module in group])
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": names.split()}
    write_json(folder / "adapter_config.json", config)
    check_together(tmp_path / "base", folder.parent, {"a": oracle})


@pytest.mark.parametrize(
    ("write", "module"),
    [(lambda folder: write_latent(folder, "glm4_moe_lite"), "kv_b_proj"), (lambda f: write_hybrid(f, True), "up_proj")],
)
def test_a_module_that_takes_no_adapter_is_named(tmp_path, write, module):
    targets = rf".*\.(o_proj|{module})"
    save_adapter(write(tmp_path / "base"), tmp_path / "adapters/a", target_modules=targets)
    with (
        start_engine(tmp_path / "base", lora__adapter_dir=str(tmp_path / "adapters")) as engine,
        pytest.raises(InvalidRequest, match=rf"cannot be applied: \S+{re.escape(module)}\.lora_A"),
    ):
        run(engine, [1, 2], lora="a")
