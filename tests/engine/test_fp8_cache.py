"""`engine.kv_cache_dtype = "fp8"`, against transformers with a cache that rounds."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.qwen2.modeling_qwen2 import apply_rotary_pos_emb

from draftline.config import load_settings
from draftline.engine.request import Returns, Sampling
from draftline.engine.scheduling import scheduler
from draftline.errors import SetupError
from draftline.inspection import inspect_model
from draftline.kernels.records import FP8
from tests.engine.conftest import DRAFTERS, start_tiny
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together, start_engine
from tests.support.rounding_cache import RoundingCache
from tests.support.server import Server
from tests.support.tiny_gemmas import write_assistant, write_gemma
from tests.support.tiny_hybrids import write_hybrid
from tests.support.tiny_latents import write_latent
from tests.support.tiny_models import rewrite, save_tiny_model

IN_FP8 = {"engine__kv_cache_dtype": "fp8"}
PROMPT = random_ids(50)
# So hot that the noise often decides, which makes a random drafter's drafts pass.
HOT = {"sampling": Sampling(8.0, seed=1), "returns": Returns(generation_logits=True)}


def logits_of(model, answer, cache=None, prompt=PROMPT):
    ids = torch.tensor([prompt + answer.ids[:-1]])
    return model(ids, past_key_values=cache).logits[0, len(prompt) - 1 :].numpy()


def distance(found, expected):
    return np.median(np.linalg.norm(found - expected, axis=1))


def assert_rounds_as(model, answer, prompt=PROMPT, **oracle):
    """A last bit of float32 may round an entry the other way, so the yardstick is what all the rounding does."""
    expected = logits_of(model, answer, RoundingCache(model.config, **oracle), prompt)
    assert distance(answer.logits, expected) < 0.1 * distance(logits_of(model, answer, prompt=prompt), expected)
    return expected


def with_weights(model, folder, change):
    """`change` edits the model, and what is stored follows."""
    for layer in model.model.layers:
        change(layer.self_attn)
    rewrite(folder, lambda tensors: tensors.update(model.state_dict()))


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_every_drafter_in_chunks_and_from_the_prefix_cache(tiny, device, drafter):
    with start_tiny(tiny, device, drafter, **IN_FP8) as engine:
        greedy = run(engine, PROMPT, 20, num_draft_tokens=2, returns=HOT["returns"])
        assert greedy.ids == assert_rounds_as(tiny.model, greedy).argmax(axis=1).tolist()
        drafted = run(engine, PROMPT, 20, num_draft_tokens=3, **HOT)
        assert_rounds_as(tiny.model, drafted)
        assert drafted.usage.reused_blocks == 3
        assert drafter == "ngram" or drafted.usage.accepted_draft_tokens
        if drafter != "ngram":
            assert (engine.parts.drafter.cache.entries.dtype == FP8) == (drafter in ("twin", "blurred"))


def test_preemption(tiny, device, monkeypatch):
    monkeypatch.setattr(scheduler, "_HORIZON", 0)
    prompts = [PROMPT[:length] for length in (3, 9, 14)]
    with start_tiny(tiny, device, "tree", **IN_FP8) as engine:
        pool = engine.parts.loop.scheduler.cache.pool
        pool.take(pool.size - 7)
        answers = run_together(as_on_a_gpu(engine), [request(ids, 40, num_draft_tokens=3, **HOT) for ids in prompts])
        assert engine.stats().preemptions > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_rounds_as(tiny.model, answer, prompt)


@pytest.mark.parametrize("family", ["gemma4", "hybrid"])
def test_sliding_layers_with_their_assistant_and_hybrids(tmp_path, device, family):
    if family == "hybrid":
        model, draft = write_hybrid(tmp_path / "target"), "ngram"
    else:
        model, draft = write_gemma(tmp_path / "target", family)[0], tmp_path / "assistant"
        write_assistant(draft, model)
    settings = {
        "target_device": device,
        "dtype": "float32",
        "engine__max_batch_tokens": 32,
        "engine__max_batch_size": 2,
    }
    with start_engine(tmp_path / "target", draft, **settings, **IN_FP8) as engine:
        assert_rounds_as(model, run(engine, PROMPT, 20, num_draft_tokens=3, **HOT))


def test_an_adapter(tiny, tmp_path):
    from tests.support.tiny_adapters import save_adapter  # A GPU host need not have peft.

    adapted = save_adapter(tiny.model, tmp_path / "tuned")
    with start_tiny(tiny, "cpu", "none", lora__adapter_dir=str(tmp_path), **IN_FP8) as engine:
        assert_rounds_as(adapted, run(engine, PROMPT, 20, lora="tuned", **HOT))


def test_large_biases_neither_overflow_nor_drown_the_keys(tmp_path, device):
    """As Qwen2's do, they lie in the pair of features that turns slowest."""
    model = save_tiny_model(tmp_path, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    with_weights(model, tmp_path, lambda own: own.k_proj.bias[7::8].copy_(torch.tensor([500, -90, 200, 310])))
    turns = model.model.rotary_emb(torch.zeros(1), torch.arange(4096)[None])

    def key_range(layer):
        bias = model.model.layers[layer].self_attn.k_proj.bias.view(1, 2, 1, 16)
        return apply_rotary_pos_emb(bias, bias, *turns)[0].mean(dim=2, keepdim=True), 4

    with start_engine(tmp_path, target_device=device, dtype="float32", **IN_FP8) as engine:
        answer = run(engine, PROMPT, 20, **HOT)
    assert_rounds_as(model, answer, key_range=key_range)
    exact, uncentred = logits_of(model, answer), logits_of(model, answer, RoundingCache(None, lambda _: (0, 4)))
    assert distance(answer.logits, exact) < 0.5 * distance(uncentred, exact)


def test_large_gains_do_not_overflow(tmp_path):
    def magnify(own):
        own.k_norm.weight *= 512
        own.q_norm.weight /= 512

    model = save_tiny_model(tmp_path, "qwen3")
    with_weights(model, tmp_path, magnify)
    with start_engine(tmp_path, **IN_FP8) as engine:
        assert_rounds_as(model, run(engine, PROMPT, 20, **HOT), key_range=lambda _: (0, 512))


def test_a_checkpoints_own_scales_are_named_and_left_aside(tmp_path, caplog):
    model, names = save_tiny_model(tmp_path), [f"model.layers.0.self_attn.{part}_scale" for part in "kv"]
    rewrite(tmp_path, lambda tensors: tensors.update({name: torch.tensor(0.03) for name in names}))
    with start_engine(tmp_path, **IN_FP8) as engine:
        assert_rounds_as(model, run(engine, PROMPT, 20, **HOT))
    assert f"k_scale and v_scale of {tmp_path} are not used" in caplog.text


@pytest.mark.slow
def test_the_split_placement(tiny):
    with Server(tiny.folder, tiny.root / "blurred", colocate=False, target_device="cpu", **IN_FP8) as server:
        answer = server.client.generate(input_ids=PROMPT, max_tokens=20, ignore_eos=True, return_generation_logits=True)
        assert server.client.status()["kv_cache_dtype"] == "fp8"
    assert_rounds_as(tiny.model, SimpleNamespace(ids=answer.token_ids, logits=answer.generation_logits))


def test_the_pool_holds_twice_the_tokens(tiny, caplog):
    found = []
    for settings in ({}, IN_FP8):
        with (
            caplog.at_level(logging.INFO),
            start_tiny(tiny, "cpu", "twin", dtype="bfloat16", engine__kv_cache_gib=2**-12, **settings) as engine,
        ):
            report = inspect_model(engine.settings)
            assert engine.parts.target.cache.entries[:, :, 0].nbytes == report.kv_bytes_per_token
            found.append(
                (
                    report.kv_cache_dtype,
                    report.kv_bytes_per_token,
                    report.draft_kv_bytes_per_token,
                    engine.stats().total_blocks,
                )
            )
    assert found == [("bfloat16", 256, 256, 32), ("fp8", 128, 128, 64)]
    assert "KV pool: 1024 tokens, in FP8" in caplog.text


@pytest.mark.parametrize("role", ["model", "draft"])
@pytest.mark.parametrize(
    ("kind", "reason"), [("glm4_moe_lite", "latent attention"), ("olmo2", "transformers' forward")]
)
def test_what_is_not_built_is_refused(tiny, tmp_path, role, kind, reason):
    (write_latent if kind == "glm4_moe_lite" else save_tiny_model)(tmp_path, kind)
    chosen = {"model": str(tiny.folder), "draft": "none", role: str(tmp_path)}
    assert reason in inspect_model(load_settings(None, chosen | {"engine.kv_cache_dtype": "fp8"})).reason
    with pytest.raises(SetupError, match=f"{reason}.*FP8 cache is not built"):
        start_engine(**chosen, **IN_FP8)
