import json

import numpy as np
import pytest

from draftline.engine.request import Returns
from draftline.errors import SetupError
from draftline.models.mlps.swiglu import SwiGlu
from tests.support.engine import random_ids, run, start_engine
from tests.support.tiny_models import oracle_ids, save_tiny_model


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
MODELS = {
    "llama 2": ("llama", {"num_key_value_heads": 4, **rope("linear", factor=2.0)}),
    "llama 3": ("llama", rope("llama3", factor=8.0, **LLAMA3)),
    "dynamic": ("llama", rope("dynamic", factor=2.0)),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "sharded, with biases": ("llama", {"max_shard_size": "60KB", "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "qwen2": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen3": ("qwen3", {}),
    "qwen2, sliding": ("qwen2", SLIDING),
    "qwen3, sliding": ("qwen3", SLIDING),
    "qwen3 with experts, sliding": ("qwen3_moe", SLIDING | {"num_experts": 8, "moe_intermediate_size": 8}),
    "phi3, sliding": ("phi3", {"sliding_window": 20}),
    "phi3, tied": ("phi3", {"tie_word_embeddings": True}),
    "gemma 3": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}),
    "gemma 4": ("gemma4_text", {"hidden_size_per_layer_input": 0, "global_head_dim": 32, "sliding_window": 20}),
    # These run through transformers' own forward.
    "gpt2": ("gpt2", {}),
    "granite": ("granite", {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.2}),
    "gemma": ("gemma", {}),
    "mixtral": ("mixtral", {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_logits_equal_transformers(name, tmp_path):
    model_type, config = MODELS[name]
    model, prompt = save_tiny_model(tmp_path, model_type, **config), random_ids(45)
    expected = oracle_ids(model, prompt)
    with start_engine(tmp_path, tmp_path, engine__max_batch_tokens=32) as engine:
        plain = run(engine, prompt, num_draft_tokens=0, returns=Returns(generation_logits=True))
        drafted = run(engine, prompt, num_draft_tokens=4)
    assert plain.ids == drafted.ids == expected
    assert drafted.usage.rounds == 3
    logits = model(model.dummy_inputs["input_ids"].new_tensor([prompt + expected[:-1]])).logits[0, len(prompt) - 1 :]
    np.testing.assert_allclose(plain.logits, logits, atol=1e-3)


def test_in_transformers_forward_a_sliding_window_bounds_the_context(tmp_path):
    save_tiny_model(tmp_path, "mixtral", sliding_window=128)
    with start_engine(tmp_path) as engine:
        assert engine.max_context == 128
    with pytest.raises(SetupError, match=r"max_context is 200, but .* at most 128"):
        start_engine(tmp_path, engine__max_context=200)


def test_padded_ids_are_never_chosen(tmp_path):
    model = save_tiny_model(tmp_path, vocab_size=2000)
    with start_engine(tmp_path, tmp_path) as engine:
        padding = list(range(engine.tokenizer.size, 2000))
        answer = run(engine, random_ids(9), num_draft_tokens=3)
    assert answer.ids == oracle_ids(model, random_ids(9), suppress_tokens=padding) != oracle_ids(model, random_ids(9))


@pytest.mark.parametrize("model_type", ["mamba", "gemma2"])
def test_what_is_not_plain_attention_is_refused_by_name(model_type, tmp_path):
    save_tiny_model(tmp_path, model_type)
    with pytest.raises(SetupError, match=f"cannot run model type '{model_type}'"):
        start_engine(tmp_path)


def test_an_unknown_model_type_is_refused_by_name(tmp_path):
    save_tiny_model(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "homegrown"}))
    with pytest.raises(SetupError, match="homegrown"):
        start_engine(tmp_path)


def test_the_last_mlp_runs_only_on_tokens_that_need_logits(tmp_path, monkeypatch):
    model, prompt, counts = save_tiny_model(tmp_path), random_ids(45), []
    forward = SwiGlu.forward
    monkeypatch.setattr(
        SwiGlu, "forward", lambda mlp, stream, *rest: counts.append(len(stream.values)) or forward(mlp, stream, *rest)
    )
    with start_engine(tmp_path, engine__prefix_cache=False) as engine:
        counts.clear()
        assert run(engine, prompt, 1).ids == oracle_ids(model, prompt)[:1]
        assert counts == [45] * (model.config.num_hidden_layers - 1) + [1]
        counts.clear()
        run(engine, prompt, 1, returns=Returns(context_logits=True))
        assert counts == [45] * model.config.num_hidden_layers
