"""Nothing in a checkpoint is passed over in silence: not its format, an adapter or a tensor."""

import shutil
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import save_file

from draftline.errors import SetupError
from draftline.models import checkpoint
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.encoder import VisionEncoder
from draftline.models.vision.projector import Projector
from draftline.textfiles import read_json
from tests.support.engine import run, start_engine
from tests.support.tiny_models import oracle_ids, rewrite, save_tiny_model
from tests.support.tiny_vision import tiny, write_json
from tests.vision.original_layouts import tower_folder, write_original_llava

MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}


def announcing(method, **table):
    return {"config.json": {"quantization_config": {"quant_method": method, **table}}}


def compressed(stored_as="pack-quantized", weights=None, **table):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int", "group_size": 128} | (weights or {})}}
    return announcing("compressed-tensors", format=stored_as, config_groups=groups, **table)


REFUSED = {
    r"awq \(4 bits\).*version 'gemv' is not built": announcing("awq", bits=4, version="GEMV"),
    "a group of 16 inputs": announcing("awq", bits=4, group_size=16),
    "desc_act True is not": announcing("gptq", bits=4, group_size=128, desc_act=True),
    "bits 3 is not": announcing("gptq", bits=4, dynamic={"+:.*down_proj": {"bits": 3}}),
    "checkpoint_format 'marlin'": announcing("gptq", bits=4, checkpoint_format="marlin"),
    "fmt 'e5m2'": announcing("fp8", fmt="e5m2"),
    "a table of this form": announcing("fp8", weight_block_size=128),
    "mxfp4.*that method is not built": announcing("mxfp4"),
    "bitsandbytes": {"config.json": {"quantization_config": {"load_in_8bit": True}}},
    r"compressed-tensors \(int-quantized, 8 bits\).*the type 'int8'": {
        "config.json": {"text_config": compressed("int-quantized", {"num_bits": 8})["config.json"]}
    },
    "the type 'float4'": compressed("nvfp4-pack-quantized", {"type": "float", "group_size": 16}),
    "actorder 'group'": compressed(weights={"actorder": "group"}),
    "the sparse format 'sparse-24-bitmask'": compressed(sparsity_config={"format": "sparse-24-bitmask"}),
    "transform_config is": compressed(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}),
    r"mlx \(4 bits\)": {"config.json": {"quantization": {"group_size": 64, "bits": 4}}},
    r"modelopt \(NVFP4\), says hf_quant_config.json": {"config.json": {}, "hf_quant_config.json": MODELOPT},
    r"gptq \(8 bits\)": {"config.json": {}, "quantize_config.json": {"bits": 8}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_format_is_refused_by_name_before_its_weights_are_asked_for(tmp_path, monkeypatch, message):
    def download(_repo_id, allow_patterns, **_options):
        assert not any(fnmatch(file, pattern) for pattern in allow_patterns for file in ("model.safetensors", "a.bin"))
        for file, content in REFUSED[message].items():
            write_json(tmp_path / file, content)
        return tmp_path

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    for name in ("someone/refused", str(tmp_path)):
        with pytest.raises(SetupError, match=message):
            Checkpoint(name)


@pytest.mark.parametrize("file", ["hf_quant_config.json", "adapter_model.safetensors"])
def test_transformers_forward_is_refused_them_too(tmp_path, file):
    save_tiny_model(tmp_path, "granite")
    write_json(tmp_path / file, MODELOPT)
    with pytest.raises(SetupError, match=file):
        start_engine(tmp_path)


def test_gguf_is_named(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(SetupError, match="holds GGUF files"):
        start_engine(tmp_path)


def adding(*names):
    return lambda tensors: tensors.update({name: torch.ones(64) for name in names})


@pytest.mark.parametrize("model_type", ["llama", "granite"])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.weight_scale",
        "model.layers.1.mlp.up_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "prompt_encoder.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_named(tmp_path, model_type, name):
    save_tiny_model(tmp_path, model_type)
    rewrite(tmp_path, adding(name))
    with pytest.raises(SetupError, match=f"does not read: {name}\\. "):
        start_engine(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "granite"])
def test_what_published_checkpoints_carry_along_does_no_harm(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type, tie_word_embeddings=True)
    layer = ["self_attn.rotary_emb.inv_freq", "self_attn.k_proj.k_scale", "mlp.down_proj._extra_state"]
    mtp = ["layers.2.eh_proj.weight", "layers.2.input_layernorm.weight", "mtp_layers.0.input_proj.weight"]
    others = ["mtp.fc.weight", "v_head.summary.weight", "model.mm_projector.0.weight", "model.vision_tower.cls"]
    rewrite(tmp_path, adding(*(f"model.layers.0.{name}" for name in layer), *(f"model.{n}" for n in mtp), *others))
    rewrite(
        tmp_path, lambda tensors: tensors.update({"lm_head.weight": model.lm_head.weight}), quantization_config=None
    )
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}})
    with start_engine(tmp_path, "ngram") as engine:
        assert run(engine, [5, 6, 7]).ids == oracle_ids(model, [5, 6, 7])


def test_only_an_unknown_family_may_have_unknown_parts(tmp_path):
    model = save_tiny_model(tmp_path, "qwen2")
    tensors = model.state_dict(prefix="language_model.") | {"audio_tower.conv1.weight": torch.ones(2)}
    save_file(tensors, tmp_path / "model.safetensors")
    text = read_json(tmp_path / "config.json")
    write_json(tmp_path / "config.json", {"model_type": "qwen2_audio", "text_config": text})
    with start_engine(tmp_path) as engine:
        assert run(engine, [5, 6, 7]).ids == oracle_ids(model, [5, 6, 7])
    write_json(tmp_path / "config.json", {"model_type": "llava", "text_config": text})
    with pytest.raises(SetupError, match="does not read: audio_tower"):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("family", "stage", "name"),
    [
        ("idefics3", VisionEncoder, "model.vision_model.encoder.layers.3.mlp.fc1.bias"),
        ("llava", Projector, "multi_modal_projector.linear_3.weight"),
        ("qwen2_vl", VisionEncoder, "visual.blocks.0.attn.qkv.weight_scale"),
        ("qwen2_vl", Projector, "visual.merger.mlp.0.weight_scale"),
    ],
)
def test_a_vision_part_reads_all_of_its_tensors_unless_it_is_turned_off(tmp_path, family, stage, name):
    shutil.copytree(tiny(family).folder, tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, adding(name))
    with pytest.raises(SetupError, match=f"does not read: {name}"):
        stage(tiny(family).settings(model=str(tmp_path)))
    stage(tiny(family).settings(model=str(tmp_path), vision={"enabled": False}))


def test_a_tower_of_ones_own_may_come_from_a_larger_model_but_its_layers_are_read_whole(tmp_path):
    tower = shutil.copytree(tower_folder(), tmp_path / "tower")
    settings = tiny("llava").settings(model=str(write_original_llava(tmp_path, mm_vision_tower=str(tower))))
    layer = next(name for name in Checkpoint(str(tower)).keys() if name.endswith("q_proj.weight"))  # noqa: SIM118
    rewrite(tower, adding("text_model.final_layer_norm.weight", "logit_scale"))
    VisionEncoder(settings)
    rewrite(tower, adding(f"{layer}_scale"))
    with pytest.raises(SetupError, match=r"does not read: .*q_proj\.weight_scale"):
        VisionEncoder(settings)


def test_so_are_those_of_a_plug_in_tower(tmp_path):
    file = tmp_path / "tower.safetensors"
    options = {"in_channels": 3, "out_channels": 32, "kernel_size": 8, "stride": 8, "bias": False}
    vision = {"tower": "torch.nn:Conv2d", "tower_options": options, "tower_weights": str(file)}
    settings = tiny("llava").settings(vision=vision)
    tensors = {"stem.weight": torch.ones(32, 3, 8, 8), "loss.temperature": torch.ones(1)}
    save_file(tensors, file)
    VisionEncoder(settings)
    save_file(tensors | {"stem.bias": torch.ones(32)}, file)
    with pytest.raises(SetupError, match=r"Conv2d does not read: stem\.bias"):
        VisionEncoder(settings)
