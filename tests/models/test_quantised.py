"""A quantised checkpoint answers as transformers does when it holds the weights that the checkpoint means."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from draftline.config import Settings
from draftline.engine.request import Returns, Sampling
from draftline.errors import SetupError
from draftline.inspection import inspect_model
from draftline.models.checkpoint import Checkpoint
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.packed import PackedWeight
from draftline.textfiles import read_json
from tests.support.engine import random_ids, run, start_engine
from tests.support.expert_layouts import as_in_memory, by_expert, publish, transposed, write_mixture
from tests.support.quantised import LEFT_PLAIN, PUBLISHED, quantise_folder
from tests.support.tiny_gemmas import write_gemma
from tests.support.tiny_hybrids import HybridMtp, write_hybrid
from tests.support.tiny_latents import LatentMtp, write_latent
from tests.support.tiny_models import oracle_ids, rewrite, save_tiny_model
from tests.support.tiny_vision import write_json

PROMPT = random_ids(12)
LOGITS = {"returns": Returns(generation_logits=True)}
QUERIES = "model.layers.0.self_attn.q_proj."


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def assert_answers_as(model, folder, **settings):
    expected = oracle_ids(model, PROMPT, 8)
    with start_engine(folder, **settings) as engine:
        answer = run(engine, PROMPT, 8, **LOGITS)
    assert answer.ids == expected
    logits = model(torch.tensor([PROMPT + expected[:-1]])).logits[0, len(PROMPT) - 1 :]
    np.testing.assert_allclose(answer.logits, logits.detach(), atol=1e-3)


def assert_answers_as_its_twin(folder, form, left_plain=LEFT_PLAIN):
    assert_answers_as(AutoModelForCausalLM.from_pretrained(quantise_folder(folder, form, left_plain)), folder)


@pytest.mark.parametrize("form", PUBLISHED)
def test_each_published_layout(folder, form):
    """With biases, and with partial blocks both ways."""
    save_tiny_model(folder, "qwen2", hidden_size=192, intermediate_size=320, initializer_range=0.1)
    assert_answers_as_its_twin(folder, form)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_writes(folder, preset):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = save_tiny_model(folder, hidden_size=128, intermediate_size=256, head_dim=32, initializer_range=0.1)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.03, 0.06).div_(1 if "W4" in preset else 30)
        elif name.endswith("weight_zero_point") and "ASYM" in preset:
            parameter.data.random_(-3, 3)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    read = AutoModelForCausalLM.from_pretrained(folder, quantization_config=CompressedTensorsConfig(dequantize=True))
    plain = save_tiny_model(folder.with_name("plain"), hidden_size=128, intermediate_size=256, head_dim=32)
    plain.load_state_dict({name: read.state_dict()[name] for name in plain.state_dict()})
    assert_answers_as(plain, folder)
    if "ASYM" in preset:
        rewrite(folder, lambda tensors: tensors.pop(f"{QUERIES}weight_zero_point"))
        with pytest.raises(SetupError, match="lacks its weight_zero_point"):
            start_engine(folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:modelopt")
@pytest.mark.parametrize("recipe", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"])
def test_what_modelopt_writes(folder, recipe):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.1}
    model, plain = (save_tiny_model(place, **sizes) for place in (folder, folder.with_name("plain")))
    quantization.quantize(model, getattr(quantization, f"{recipe}_CFG"), lambda model: model(torch.tensor([PROMPT])))
    for name, module in model.named_modules():
        if hasattr(module, "weight_quantizer"):
            plain.get_submodule(name).weight.data = module.weight_quantizer(module.weight).detach().clone()
    export_hf_checkpoint(model, torch.float32, folder)

    assert load_file(folder / "model.safetensors")[f"{QUERIES}weight"].dtype == torch.float8_e4m3fn
    assert_answers_as(plain, folder)


@pytest.mark.parametrize(("model_type", "form"), [("phi3", "fp8 small blocks"), ("phi3", "awq"), ("granite", "gptq")])
def test_fused_tensors_and_transformers_forward(folder, model_type, form):
    save_tiny_model(folder, model_type)
    assert_answers_as_its_twin(folder, form)


def test_a_quantised_head_and_parts_of_a_product_left_plain(folder, caplog):
    save_tiny_model(folder, vocab_size=320)
    assert_answers_as_its_twin(folder, "awq", left_plain=r"embed_tokens|0\.self_attn\.k_proj|1\.mlp\.gate_proj")
    assert "stored in different formats" in caplog.text


def test_older_modelopt_says_so_in_a_file_of_its_own(folder):
    save_tiny_model(folder)
    twin = quantise_folder(folder, "modelopt tensors")
    write_json(folder / "config.json", read_json(twin / "config.json"))
    write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}})
    assert_answers_as(AutoModelForCausalLM.from_pretrained(twin), folder)


def test_experts_behind_a_quantised_router(folder):
    write_mixture(folder, "qwen3_moe", by_expert, num_experts=8, moe_intermediate_size=32)
    assert_answers_as_its_twin(folder, "gptq", left_plain="embed_tokens|lm_head")


def hybrid(folder, layout):
    model = write_hybrid(folder, True, moe_intermediate_size=96, shared_expert_intermediate_size=96)
    publish(model, folder, layout)
    HybridMtp(model, layout).save(folder)


def latent(folder, _layout):
    LatentMtp(write_latent(folder, "deepseek_v3")).save(folder)


@pytest.mark.parametrize(
    ("write", "layout", "form", "left_plain"),
    [
        (hybrid, as_in_memory, "fp8 small blocks", LEFT_PLAIN),
        (hybrid, by_expert, "awq", f"{LEFT_PLAIN}|shared_expert"),
        (latent, by_expert, "fp8 small blocks", LEFT_PLAIN),
    ],
)
def test_whole_families_draft_and_answer_as_their_plain_twins(folder, write, layout, form, left_plain):
    def answer(folder):
        with start_engine(folder, "mtp") as engine:
            return run(engine, PROMPT, 24, sampling=Sampling(4.0, seed=1), num_draft_tokens=2, **LOGITS)

    write(folder, layout)
    expected, actual = answer(quantise_folder(folder, form, left_plain)), answer(folder)
    assert actual.ids == expected.ids
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
    assert 0 < actual.usage.accepted_draft_tokens == expected.usage.accepted_draft_tokens < actual.usage.draft_tokens


def test_stacks_stored_as_inputs_by_outputs(folder):
    write_mixture(folder, "qwen3_moe", transposed, hidden_size=192, moe_intermediate_size=160, initializer_range=0.1)
    with start_engine(quantise_folder(folder, "fp8 blocks")) as plain, start_engine(folder) as quantised:
        np.testing.assert_allclose(
            *(run(engine, PROMPT, 4, **LOGITS).logits for engine in (plain, quantised)), atol=1e-3
        )


def test_gemma_with_experts_and_a_quantised_tower(folder):
    write_gemma(folder, "gemma4_moe")
    twin = quantise_folder(folder, "fp8 small blocks", left_plain=f"{LEFT_PLAIN}|position_embedding|router")
    assert_answers_as(AutoModelForCausalLM.from_pretrained(twin), folder)
    tower = next(name for name in Checkpoint(str(twin)).keys() if "vision_tower" in name and "q_proj" in name)  # noqa: SIM118
    assert torch.equal(Checkpoint(str(folder))[tower], Checkpoint(str(twin))[tower])


def test_an_adapter_on_a_quantised_hybrid(folder, tmp_path):
    """Its rates are a product apart."""
    from tests.support.tiny_adapters import save_adapter  # The other tests do without peft.

    write_hybrid(folder)
    adapted = save_adapter(
        AutoModelForCausalLM.from_pretrained(quantise_folder(folder, "fp8 blocks")), tmp_path / "a/b"
    )
    with start_engine(folder, lora__adapter_dir=str(tmp_path / "a")) as engine:
        assert run(engine, PROMPT, 8, lora="b").ids == oracle_ids(adapted, PROMPT, 8) != run(engine, PROMPT, 8).ids


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "plain"), [("fp8 blocks", LEFT_PLAIN), ("awq", f"{LEFT_PLAIN}|shared_expert")], ids=["fp8", "int4"]
)
def test_on_a_gpu_it_has_the_bits_of_its_plain_twin(folder, form, plain):
    sizes = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 64)
    publish(write_hybrid(folder, True, hidden_size=256, initializer_range=0.06, **sizes), folder, by_expert)
    twin, asked = quantise_folder(folder, form, plain), {"sampling": Sampling(4.0, seed=1), **LOGITS}
    settings = {"target_device": "cuda", "dtype": "float16", "engine__cuda_graphs": False}
    with start_engine(folder, "ngram", **settings) as engine:
        assert engine.parts.exactness.holds
        answers = [run(engine, PROMPT * 3, 12, num_draft_tokens=count, **asked) for count in (0, 2, 5)]
    with start_engine(twin, **settings) as engine:
        expected = run(engine, PROMPT * 3, 12, **asked)
    assert all(np.array_equal(answer.logits, expected.logits) for answer in answers)


def test_quantize_rounds_each_output_to_fp8(folder):
    model = save_tiny_model(folder)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scales = (weight.abs().amax(1, keepdim=True) / 448).bfloat16().float()
            weight.copy_((weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales)
    assert_answers_as(model, folder, quantize="fp8")


@pytest.mark.parametrize(("model_type", "message"), [("llama", "in INT4 already"), ("granite", "own decoder")])
def test_quantize_is_refused_where_it_would_do_nothing(folder, model_type, message):
    save_tiny_model(folder, model_type)
    if model_type == "llama":
        quantise_folder(folder, "awq")
    with pytest.raises(SetupError, match=message):
        start_engine(folder, quantize="fp8")


@pytest.mark.parametrize(("form", "is_random"), [("fp8 blocks", False), ("awq", False), ("gptq channels", True)])
def test_inspect_gives_the_bytes_that_a_gpu_would_hold(folder, form, is_random, monkeypatch):
    def count(method):
        def counted(loader, *arguments):
            weight = method(loader, *arguments)
            if isinstance(weight, PackedWeight):
                codes, _, _, (scales, _, _, inputs) = weight.operand
                saved.append(2 * len(codes) * inputs - codes.nbytes - scales.nbytes)
            return weight

        return counted

    def report(device):
        return inspect_model(Settings(model=str(folder), target_device=device, dtype="bfloat16"))

    write_mixture(folder, "qwen3_moe", by_expert, hidden_size=256, moe_intermediate_size=128)
    plain, saved = report("cuda"), []
    quantise_folder(folder, form)
    for name in ("weight", "stack"):
        monkeypatch.setattr(WeightLoader, name, count(getattr(WeightLoader, name)))
    with start_engine(folder, dtype="bfloat16", engine__random_weights=is_random):
        on_gpu, on_cpu = report("cuda"), report("cpu")
    assert on_gpu.weight_bytes == plain.weight_bytes - sum(saved) < 0.8 * plain.weight_bytes
    assert (on_gpu.quantisation, on_gpu.stays_packed) == ("FP8" if "fp8" in form else "INT4", True)
    assert (on_cpu.weight_bytes, on_cpu.stays_packed) == (plain.weight_bytes, False)


@pytest.mark.parametrize(
    ("form", "role", "change", "message"),
    [
        ("gptq", "g_idx", lambda groups: groups.flip(0), "scatters its groups"),
        ("gptq", "qzeros", None, "lacks its qzeros"),
        ("awq", "scales", lambda scales: scales.repeat(2, 1), "fit no group or block"),
        ("awq", "qweight", lambda words: words.long(), "is int64, but awq stores int32"),
        ("awq", "qweight", lambda words: words[0], r"qweight has shape \[8\]"),
        ("fp8 small blocks", "weight_scale_inv", lambda scales: scales.T, "fit no group or block"),
        ("fp8 small blocks", "weight_scale_inv", lambda scales: scales / 0, "a scale of inf"),
        ("fp8 tensors", "weight_scale", None, "is float8_e4m3fn, but lacks its scales"),
        ("fp8 tensors", "weight", lambda codes: codes.to(torch.float8_e5m2), "is float8_e5m2, but fp8 stores"),
        ("fp8 tensors", "weight", lambda codes: codes[:32], r"has shape \[32, 64\], expected \[64, 64\]"),
        ("modelopt tensors", "weight_scale_2", lambda _: torch.ones(1), "does not read: .*weight_scale_2"),
    ],
)
def test_a_module_that_is_not_as_its_format_says_is_named(folder, form, role, change, message):
    def spoil(tensors):
        old = tensors.pop(QUERIES + role, None)
        tensors |= {QUERIES + role: change(old).contiguous()} if change else {}

    save_tiny_model(folder)
    quantise_folder(folder, form)
    rewrite(folder, spoil)
    with pytest.raises(SetupError, match=message) as refusal:
        start_engine(folder)
    assert "layers.0.self_attn.q_proj" in str(refusal.value)
