"""GLM-4.7-Flash and DeepSeek-V3 on our own decoder."""

import numpy as np
import pytest
import torch

from draftline.engine.request import Returns, Sampling
from draftline.engine.scheduling import scheduler
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, request, run, run_together, start_engine
from tests.support.recorded_drafts import Recorded
from tests.support.tiny_latents import LatentMtp, write_latent
from tests.support.tiny_models import oracle_ids

LOGITS = Returns(generation_logits=True)
MODELS = {
    "glm": ("glm4_moe_lite", {}),
    "deepseek": ("deepseek_v3", {}),
    "plain queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "with biases": ("glm4_moe_lite", {"attention_bias": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_logits_equal_transformers(tmp_path, device, name):
    model_type, config = MODELS[name]
    model, prompt = write_latent(tmp_path / "target", model_type, tmp_path / "draft", **config), random_ids(45)
    expected = oracle_ids(model, prompt, 24)
    settings = {
        "target_device": device,
        "dtype": "float32",
        "engine__max_batch_tokens": 32,
        "engine__cuda_graphs": False,
    }
    with start_engine(tmp_path / "target", tmp_path / "draft", **settings) as engine:
        answers = [run(engine, prompt, 24, num_draft_tokens=count, returns=LOGITS) for count in (0, 2, 5)]
    logits = model(torch.tensor([prompt + expected[:-1]])).logits[0, len(prompt) - 1 :]
    for answer in answers:
        assert answer.ids == expected
        np.testing.assert_allclose(answer.logits, logits, atol=1e-3)
    assert all(0 < answer.usage.accepted_draft_tokens < answer.usage.draft_tokens for answer in answers[1:])


@pytest.mark.parametrize("model_type", ["glm4_moe_lite", "deepseek_v3"])
def test_its_own_mtp_layer_drafts_as_transformers_layer_does(tmp_path, model_type):
    head = LatentMtp(write_latent(tmp_path / "target", model_type))
    Recorded(head, tmp_path, "cpu", 21, tokens=30, engine__max_batch_tokens=8).check_chains()


@pytest.mark.parametrize(
    "drafter",
    [{}, {"speculation__mtp_mode": "vanilla"}, {"speculation__tree": TREE}],
    ids=["chain", "vanilla", "tree"],
)
def test_drafts_chunks_cache_hits_and_preemption_change_nothing(tmp_path, device, monkeypatch, drafter):
    LatentMtp(write_latent(tmp_path, "deepseek_v3")).save(tmp_path)
    monkeypatch.setattr(scheduler, "_HORIZON", 0)
    usual = {
        "target_device": device,
        "dtype": "float32" if device == "cpu" else "bfloat16",
        "engine__max_batch_size": 4,
    }
    hot = {"sampling": Sampling(4.0, seed=5), "returns": LOGITS}
    requests = [request(random_ids(32) + random_ids(seed, seed), 70, **hot) for seed in range(1, 5)]
    with start_engine(tmp_path, engine__prefix_cache=False, engine__cuda_graphs=False, **usual) as engine:
        alone = [run_together(engine, [each])[0] for each in requests]
    drafting = {"speculation__num_draft_tokens": 3, "engine__max_batch_tokens": 24} | drafter
    with start_engine(tmp_path, "auto", **usual | drafting) as engine:
        pool = engine.parts.loop.scheduler.cache.pool
        pool.take(pool.size - 18)
        answers = run_together(engine, requests)
        assert engine.stats().preemptions and engine.stats().cached_prompt_tokens
    for answer, expected in zip(answers, alone, strict=True):
        assert answer.ids == expected.ids and answer.usage.accepted_draft_tokens
        np.testing.assert_allclose(answer.logits, expected.logits, rtol=0, atol=1e-3 if device == "cpu" else 0)
