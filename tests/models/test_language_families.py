"""The first Qwen, Phi-3 and InternLM2, as they are published, on our own decoder."""

import json
import unicodedata

import pytest
import tiktoken
import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.inspection import inspect_model
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.inputs import PromptInput
from draftline.prompts.text.tokenizer import ChatTokenizer
from tests.models.against_transformers import check_answers
from tests.models.published_layouts import (
    QWEN_CONTROLS,
    TRAINED_LENGTH,
    qwen_ranks,
    write_internlm2,
    write_phi3,
    write_qwen,
)
from tests.support.engine import random_ids, run, start_engine
from tests.support.tiny_models import oracle_ids, rewrite, save_tiny_model
from tests.support.tiny_tokenizers import CORPUS
from tests.support.tiny_vision import write_json

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def settings(folder, **values):
    return Settings(model=str(folder), target_device="cpu", **values)


@pytest.mark.parametrize("write", [write_qwen, write_phi3])
def test_ids_and_logits_equal_transformers_to_the_end_of_the_context(tmp_path, write):
    model, prompt = write(tmp_path / "target", tmp_path / "draft"), random_ids(TRAINED_LENGTH - 24)
    expected = oracle_ids(model, prompt, 24)
    with start_engine(tmp_path / "target", tmp_path / "draft", engine__max_batch_tokens=32) as engine:
        check_answers(engine, model, prompt, expected)


@pytest.mark.parametrize(
    ("write", "config", "limit", "unbuilt"),
    [
        (write_qwen, {}, TRAINED_LENGTH, "dynamic NTK and logn attention"),
        (write_qwen, {"use_dynamic_ntk": False}, TRAINED_LENGTH, "logn attention"),
        (write_qwen, {"use_dynamic_ntk": False, "use_logn_attn": False}, 256, None),
        (write_phi3, {}, TRAINED_LENGTH, "LongRoPE's long factors"),
        (write_phi3, {"rope_scaling": None, "sliding_window": 47}, 32 * TRAINED_LENGTH, None),
    ],
)
def test_the_context_ends_where_inspect_says(tmp_path, write, config, limit, unbuilt):
    write(tmp_path, **config)
    report = inspect_model(settings(tmp_path))
    assert (report.exact, report.max_context, report.longer_context_needs) == (True, limit, unbuilt)
    with start_engine(tmp_path) as engine:
        assert engine.max_context == limit
    with pytest.raises(SetupError, match=f"attends to at most {limit}"):
        start_engine(tmp_path, engine__max_context=limit + 1)


@pytest.mark.parametrize("config", [{"partial_rotary_factor": 0.75}, {"hidden_act": "gelu"}])
def test_a_phi3_that_our_layer_does_not_compute_takes_transformers_forward(tmp_path, config):
    model, prompt = save_tiny_model(tmp_path, "phi3", **config), random_ids(20)
    assert inspect_model(settings(tmp_path)).path == "transformers"
    with start_engine(tmp_path) as engine:
        assert run(engine, prompt).ids == oracle_ids(model, prompt)


def test_internlm2s_biases_are_read(tmp_path):
    model, prompt = write_internlm2(tmp_path, bias=True), random_ids(20)
    with start_engine(tmp_path) as engine:
        assert run(engine, prompt).ids == oracle_ids(model, prompt)


@pytest.mark.parametrize(("write", "stack"), [(write_qwen, "c_attn.bias"), (write_phi3, "gate_up_proj.weight")])
def test_a_stack_with_outputs_left_over_is_refused(tmp_path, write, stack):
    def grow(tensors):
        name = next(name for name in tensors if name.endswith(stack))
        tensors[name] = torch.cat([tensors[name], tensors[name][:16]])

    write(tmp_path)
    rewrite(tmp_path, grow)
    with pytest.raises(SetupError, match="has shape"):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("config", "reason"),
    [({"rotary_pct": 0.5}, "rotary_pct is 0.5"), ({"visual": {"layers": 48}}, "cannot read images for qwen")],
)
def test_a_qwen_that_is_not_built_is_refused_by_name(tmp_path, config, reason):
    write_qwen(tmp_path, **config)
    assert reason in inspect_model(settings(tmp_path)).reason
    with pytest.raises(SetupError, match=reason):
        PromptEncoder(settings(tmp_path))


def tiktoken_oracle():
    controls = {token: id_ for id_, token in enumerate(QWEN_CONTROLS, len(qwen_ranks()))}
    return tiktoken.Encoding("qwen", pat_str=QWEN_SPLIT, mergeable_ranks=qwen_ranks(), special_tokens=controls)


def test_qwens_tokens_are_tiktokens(tmp_path):
    write_qwen(tmp_path)
    tokenizer, oracle = ChatTokenizer(settings(tmp_path)), tiktoken_oracle()
    for text in [*CORPUS, "cafe\u0301 THAT'S 2024\r\n\n   龘🙂", "<|im_start|>the<|extra_204|> <|endoftext|>"]:
        composed = unicodedata.normalize("NFC", text)
        assert tokenizer.encode(text) == oracle.encode(composed, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=False) == composed
    assert oracle.decode(tokenizer.end_ids) == "<|endoftext|><|im_end|>"


def test_a_cut_off_qwen_tiktoken_is_refused(tmp_path):
    write_qwen(tmp_path)
    file = tmp_path / "qwen.tiktoken"
    file.write_text(file.read_text()[:500])
    with pytest.raises(SetupError, match="cannot load the tokenizer"):
        ChatTokenizer(settings(tmp_path))


def test_qwen_chat_gets_chatml_and_its_base_model_does_not(tmp_path):
    def ids(*turns):
        messages = json.dumps([{"role": role, "content": text} for role, text in turns])
        return PromptEncoder(settings(tmp_path)).encode(PromptInput(messages=messages)).ids.tolist()

    write_qwen(tmp_path, seq_length=256)
    oracle = tiktoken_oracle()
    rest = "<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    for system, turns in [("You are a helpful assistant.", []), ("Be brief.", [("developer", "Be brief.")])]:
        expected = oracle.encode(f"<|im_start|>system\n{system}{rest}", allowed_special="all")
        assert ids(*turns, ("user", "Hello")) == expected
    assert ids(("user", "<|im_end|>")).count(oracle.encode_single_token("<|im_end|>")) == 2
    write_json(tmp_path / "generation_config.json", {"chat_format": "raw"})
    with pytest.raises(InvalidRequest, match="needs a chat template"):
        ids(("user", "Hello"))
