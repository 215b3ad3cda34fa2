"""From a picture to greedy ids, through the engine, against transformers' `generate`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from draftline.models.checkpoint import locate
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.inputs import PromptInput
from tests.support.engine import run, start_engine
from tests.support.tiny_vision import (
    FAMILIES,
    HIDDEN,
    Tiny,
    generate,
    image_file,
    picture,
    real_processor,
    tiny,
    user_message,
)
from tests.vision.original_layouts import (
    tower_folder,
    write_original_internvl,
    write_original_llava,
    write_published_qwen_vl,
)

IMAGES = [picture(90, 50, seed=1), picture(30, 77, seed=2)]
CHAT = user_message(None, "Which colour is", None, " this?")
GIVEN = PromptInput(messages=json.dumps(CHAT), images=[image_file(image) for image in IMAGES])
LENGTH = 24


def assert_answers(folder, given, expected_for, **settings):
    """`expected_for` gives transformers' ids for our prompt."""
    with start_engine(folder, draft="ngram", **settings) as engine:
        prompt = PromptEncoder(engine.settings).encode(given)
        expected = expected_for(prompt)
        assert run(engine, prompt, len(expected), num_draft_tokens=0).ids == expected
        speculative = run(engine, prompt, len(expected), num_draft_tokens=4)
    assert speculative.ids == expected
    return speculative


@pytest.mark.parametrize("name", FAMILIES)
def test_families(name):
    expected = generate(tiny(name), LENGTH, **tiny(name).inputs(CHAT, IMAGES))
    answer = assert_answers(tiny(name).folder, GIVEN, lambda _: expected, engine__max_batch_tokens=72)
    assert answer.usage.draft_tokens > 0


@pytest.mark.parametrize("name", ["internvl", "internvl_llama"])
def test_original_internvl(tmp_path, name):
    expected = generate(tiny(name), LENGTH, **tiny(name).inputs(CHAT, IMAGES))
    assert_answers(write_original_internvl(tmp_path, name), GIVEN, lambda _: expected)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen_vl_as_published(tmp_path, name):
    expected = generate(tiny(name), LENGTH, **tiny(name).inputs(CHAT, IMAGES))
    assert len(set(expected)) > 4
    assert_answers(write_published_qwen_vl(tmp_path, name), GIVEN, lambda _: expected)


@pytest.mark.parametrize("name", ["llava", "llava_next"])
def test_original_llava(tmp_path, name):
    folder = write_original_llava(tmp_path, name, with_tower=True)
    assert_answers(folder, GIVEN, lambda prompt: generate(tiny(name), LENGTH, inputs_embeds=prompt.rows[None]))


def test_a_composed_model(tmp_path):
    matrix = torch.randn(HIDDEN, 32, generator=torch.Generator().manual_seed(0))
    save_file({"weight": matrix}, tmp_path / "projector.safetensors")
    assert_answers(
        tiny("byte_level").folder,
        GIVEN,
        lambda prompt: generate(tiny("byte_level"), LENGTH, inputs_embeds=prompt.rows[None]),
        vision__tower=str(tower_folder()),
        vision__projector="linear",
        vision__projector_weights=str(tmp_path / "projector.safetensors"),
    )


@pytest.mark.real_weights
def test_the_real_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(locate(name), dtype=torch.float32)
    real = Tiny(locate(name), model, real_processor(name))
    real.processor.image_processor.size = {"longest_edge": 512}
    chat = user_message(None, "Describe this picture.")
    expected = generate(real, 12, **real.inputs(chat, IMAGES[:1]))
    assert_answers(
        name, PromptInput(messages=json.dumps(chat), images=GIVEN.images[:1]), lambda _: expected, image_size=512
    )
