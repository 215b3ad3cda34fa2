"""Mixtures of experts on our own decoder."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline.config import Settings
from draftline.engine.request import Returns
from draftline.errors import SetupError
from draftline.inspection import inspect_model
from draftline.models.checkpoint import locate
from draftline.prompts.prompt import Prompt
from tests.models.against_transformers import check_answers
from tests.support.engine import random_ids, run, start_engine
from tests.support.expert_layouts import as_granite, as_in_memory, by_expert, transposed, write_mixture
from tests.support.tiny_models import oracle_ids, rewrite

LOGITS = Returns(generation_logits=True)
MIXTURES = {
    "qwen3": ("qwen3_moe", by_expert, {}),
    "qwen3, softmax over all": ("qwen3_moe", as_in_memory, {"norm_topk_prob": False}),
    "qwen3, square and transposed": ("qwen3_moe", transposed, {"moe_intermediate_size": 32}),
    "qwen3, square": ("qwen3_moe", as_in_memory, {"moe_intermediate_size": 64}),
    "qwen3, partly dense": (
        "qwen3_moe",
        by_expert,
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "granite": ("granitemoe", as_granite, {}),
    "granite, as in memory": ("granitemoe", as_in_memory, {"attention_bias": True}),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MIXTURES)
def test_ids_and_logits_equal_transformers(tmp_path, name, device):
    model_type, layout, config = MIXTURES[name]
    model = write_mixture(tmp_path / "target", model_type, layout, tmp_path / "draft", **config)
    prompt = random_ids(45)
    expected = oracle_ids(model, prompt, 24)
    assert inspect_model(Settings(model=str(tmp_path / "target"), target_device="cpu")).exact
    settings = {"target_device": device, "dtype": "float32", "engine__max_batch_tokens": 32}
    with start_engine(tmp_path / "target", tmp_path / "draft", **settings) as engine:
        check_answers(engine, model, prompt, expected)
        given = run(engine, Prompt(np.full(45, -1, np.int32), model.model.embed_tokens.weight[prompt]), 24)
    assert given.ids == expected


@pytest.mark.parametrize(
    ("change", "config", "reason"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.experts.5.up_proj.weight"), {}, r"experts\.5\.up_proj"),
        (lambda _: None, {"num_experts": 5}, r"expected \[5, 64\]"),
        (lambda _: None, {"num_experts_per_tok": 7}, "num_experts_per_tok is 7, but the model has 6 experts"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.experts.0.up_proj.bias": torch.ones(24)}), {}, "biases"),
        (
            lambda tensors: tensors.update({"model.layers.0.mlp.shared_expert.up_proj.weight": torch.ones(24, 64)}),
            {},
            "shared_expert",
        ),
    ],
)
def test_experts_that_do_not_fit_their_config_are_refused(tmp_path, change, config, reason):
    write_mixture(tmp_path, "qwen3_moe", by_expert)
    rewrite(tmp_path, change, **config)
    with pytest.raises(SetupError, match=reason):
        start_engine(tmp_path)


@pytest.mark.slow
@pytest.mark.real_weights
def test_the_real_granite_answers_as_transformers():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    with start_engine(name, "ngram", dtype="float32") as engine:
        prompt = engine.tokenizer.encode("Repeat twice: the ferry to the island leaves at nine.\nThe ferry to")
        plain, drafted = (
            run(engine, prompt, 24, num_draft_tokens=0, returns=LOGITS),
            run(engine, prompt, 24, num_draft_tokens=5),
        )
    model = AutoModelForCausalLM.from_pretrained(locate(name), dtype=torch.float32).requires_grad_(False)
    logits = model(torch.tensor([prompt + plain.ids[:-1]])).logits[0, len(prompt) - 1 :]

    assert plain.ids == drafted.ids == logits.argmax(1).tolist()
    assert drafted.usage.accepted_draft_tokens > 0
    np.testing.assert_allclose(plain.logits, logits, atol=1e-3)
