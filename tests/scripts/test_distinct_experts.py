import numpy as np
import pytest
import torch

from draftline.textfiles import read_json
from scripts.benchmarks.distinct_experts import distinct_experts, measure
from tests.support.engine import random_ids
from tests.support.expert_layouts import by_expert, write_mixture
from tests.support.tiny_models import oracle_ids
from tests.support.tiny_vision import write_json


def test_it_notes_the_experts_that_transformers_chooses(tmp_path):
    model = write_mixture(tmp_path / "target", "qwen3_moe", by_expert)
    prompts = [random_ids(19, seed) for seed in (0, 1)]
    chosen = measure(
        {"model": str(tmp_path / "target"), "target_device": "cpu", "engine.max_batch_tokens": 16}, prompts, 3
    )

    texts = torch.tensor([prompt + oracle_ids(model, prompt, 3) for prompt in prompts])
    logits = torch.stack(model.model(texts, output_router_logits=True).router_logits).unflatten(1, texts.shape)
    least = logits.topk(model.config.num_experts_per_tok).values[..., -1:]
    assert np.array_equal(chosen, (logits >= least).transpose(0, 1))


def test_random_weights_route_about_as_evenly_as_chance(tmp_path):
    write_mixture(tmp_path / "target", "qwen3_moe", by_expert)
    (tmp_path / "target/model.safetensors").unlink()
    config = read_json(tmp_path / "target/config.json") | {"hidden_size": 2048, "head_dim": 256}
    write_json(tmp_path / "target/config.json", config | {"tie_word_embeddings": False})
    settings = {"model": str(tmp_path / "target"), "target_device": "cpu", "engine.random_weights": True}
    chosen = measure(settings, [random_ids(16, seed) for seed in range(6)], 8)
    for name, (measured, by_chance) in distinct_experts(chosen, 16, [3]).items():
        assert measured > 0.9 * by_chance, name


def test_a_round_counts_each_expert_once():
    texts = [[3, 3, 0, 0, 1], [2, 3, 0, 2, 2]]
    assert distinct_experts(np.eye(4, dtype=bool)[texts][:, None], 2, [1]) == {
        "Plain, batch 1": (1, 1),
        "Plain, batch 2": pytest.approx((5 / 3, 1.75)),
        "1 drafts, batch 1": (1.5, 1.75),
        "A prompt of 2": (1.5, 1.75),
    }
