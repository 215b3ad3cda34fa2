"""A checkpoint that would give wrong answers stops start-up, with the cause."""

import pytest
import torch

from draftline.errors import SetupError
from draftline.models.language import LanguageCheckpoint
from draftline.textfiles import read_json
from tests.support.engine import run, start_engine
from tests.support.tiny_models import oracle_ids, rewrite, save_tiny_model
from tests.support.tiny_vision import write_json

TIE = "tie_word_embeddings"
TABLE = "model.embed_tokens.weight"
QUERIES = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(QUERIES, torch.float8_e4m3fn), (QUERIES, torch.int8), (QUERIES.replace("weight", "qweight"), torch.int32)],
)
def test_quantised_weights_that_no_config_announces_are_refused(tmp_path, name, dtype):
    save_tiny_model(tmp_path)

    def quantise(tensors):
        tensors[name] = (100 * tensors.pop(QUERIES)).to(dtype)

    rewrite(tmp_path, quantise)
    with pytest.raises(SetupError, match=r"q_proj\.weight.*(lacks its scales|that module has qweight)"):
        start_engine(tmp_path)


def test_a_tensor_that_transformers_would_draw_at_random_is_named(tmp_path):
    save_tiny_model(tmp_path, "granite")
    rewrite(tmp_path, lambda tensors: tensors.pop(QUERIES))
    with pytest.raises(SetupError, match=f"lacks 1 tensors, such as {QUERIES}"):
        start_engine(tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("content", ["", "version https://git-lfs.github.com/spec/v1\n"])
def test_weights_that_were_never_downloaded_are_named(tmp_path, file, content):
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    (tmp_path / file).write_text(content)
    with pytest.raises(SetupError, match=f"{file}; download it again"):
        LanguageCheckpoint(str(tmp_path)).embedding_table()


def test_no_one_is_asked_whether_to_run_a_checkpoints_code(tmp_path, monkeypatch):
    questions = []
    monkeypatch.setattr("builtins.input", questions.append)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write_json(
        tmp_path / "config.json", {"model_type": "own", "auto_map": classes, "llm_config": {"model_type": "gemma"}}
    )
    with pytest.raises(SetupError, match="cannot run gemma"):
        LanguageCheckpoint(str(tmp_path)).embedding_table()
    assert not questions


@pytest.mark.parametrize("model_type", ["llama", "granite"])
def test_tied_weights_may_be_stored_as_the_output_head_alone(tmp_path, model_type):
    model = save_tiny_model(tmp_path, model_type, tie_word_embeddings=True)
    rewrite(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(TABLE)}))
    with start_engine(tmp_path) as engine:
        assert run(engine, [5, 6, 7]).ids == oracle_ids(model, [5, 6, 7])


def test_an_untied_output_head_does_not_stand_in_for_the_table(tmp_path):
    save_tiny_model(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.pop(TABLE))
    with pytest.raises(SetupError, match="no embed_tokens"):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("config", "is_tied"),
    [
        ({"model_type": "qwen2_vl", TIE: True}, True),
        ({"model_type": "qwen2_5_vl", TIE: False}, False),
        ({"model_type": "qwen2_5_vl", "text_config": {TIE: True}}, True),
        ({"model_type": "qwen3_vl", TIE: True, "text_config": {}}, True),
        ({"model_type": "qwen3_vl_moe", TIE: False, "text_config": {}}, False),
        ({"model_type": "llava", "text_config": {"model_type": "qwen2", TIE: True}}, True),
        ({"model_type": "internvl_chat", "llm_config": {"model_type": "qwen2", TIE: True}}, True),
        ({"model_type": "gemma3"}, True),
    ],
)
def test_the_tie_is_found_wherever_the_config_states_it(tmp_path, config, is_tied):
    write_json(tmp_path / "config.json", config)
    assert LanguageCheckpoint(str(tmp_path)).config.tie_word_embeddings is is_tied


def test_the_table_does_not_stand_in_for_a_head_that_a_nested_config_unties(tmp_path):
    save_tiny_model(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    write_json(tmp_path / "config.json", {"llm_config": read_json(tmp_path / "config.json")})
    with pytest.raises(SetupError, match=r"has no lm_head\.weight"):
        start_engine(tmp_path)
