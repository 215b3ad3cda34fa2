import numpy as np
import pytest
import torch

from scripts.benchmarks.distinct_experts import distinct_experts, measure
from tests.support.engine import random_ids
from tests.support.expert_layouts import by_expert, write_mixture
from tests.support.tiny_models import oracle_ids


def test_it_notes_the_experts_that_transformers_chooses(tmp_path):
    model = write_mixture(tmp_path / "target", "qwen3_moe", by_expert, tmp_path / "draft")
    prompts = [random_ids(19, seed) for seed in (0, 1)]
    chosen = measure(
        {"model": str(tmp_path / "target"), "target_device": "cpu", "engine.max_batch_tokens": 16}, prompts, 3
    )

    texts = torch.tensor([prompt + oracle_ids(model, prompt, 3) for prompt in prompts])
    logits = torch.stack(model.model(texts, output_router_logits=True).router_logits).unflatten(1, texts.shape)
    least = logits.topk(model.config.num_experts_per_tok).values[..., -1:]
    assert np.array_equal(chosen, (logits >= least).transpose(0, 1))


def test_a_round_counts_each_expert_once():
    texts = [[3, 3, 0, 0, 1], [2, 3, 0, 2, 2]]
    assert distinct_experts(np.eye(4, dtype=bool)[texts][:, None], 2, [1]) == {
        "Plain, batch 1": (1, 1),
        "Plain, batch 2": pytest.approx((5 / 3, 1.75)),
        "1 drafts, batch 1": (1.5, 1.75),
        "A prompt of 2": (1.5, 1.75),
    }
