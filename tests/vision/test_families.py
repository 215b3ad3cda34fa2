"""Each family's prompt is what transformers feeds its own language model."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch

from draftline.errors import InvalidRequest, SetupError
from draftline.models.vision.encoder import VisionEncoder
from draftline.models.vision.projector import Projector
from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.inputs import PromptInput
from draftline.prompts.preprocessor import Preprocessor
from tests.support.tiny_vision import FAMILIES, image_file, picture, tiny, user_message, write_json

IMAGES = [picture(90, 50, seed=1), picture(30, 77, seed=2), picture(40, 40, seed=3)]
FILES = [image_file(image) for image in IMAGES]
CHAT = user_message("Look:\n", None, None, "\nWhich colour is", None, " this?")


@cache
def stages(name):
    return Stages.local(tiny(name).settings())


def encode(name, **inputs):
    return PromptEncoder(tiny(name).settings(), stages(name)).encode(PromptInput(**inputs))


def assert_same_prompt(first, second):
    np.testing.assert_array_equal(first.ids, second.ids)
    np.testing.assert_array_equal(first.position_ids, second.position_ids)
    torch.testing.assert_close(first.rows, second.rows, rtol=0, atol=0)
    torch.testing.assert_close(first.layer_rows, second.layer_rows, rtol=0, atol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_three_images_give_the_ids_rows_and_positions_of_transformers(name):
    inputs = tiny(name).inputs(CHAT, IMAGES)
    expected = tiny(name).decoder_inputs(inputs)

    prompt = encode(name, messages=json.dumps(CHAT), images=FILES)

    assert prompt.ids.tolist() == inputs["input_ids"][0].tolist()
    torch.testing.assert_close(prompt.rows, expected["inputs_embeds"][0], rtol=1e-4, atol=1e-4)
    if name.startswith("qwen"):
        assert prompt.position_ids.tolist() == expected["position_ids"][-3:, 0].tolist()
    else:
        assert prompt.position_ids is None
    if name.startswith("qwen3_vl"):
        at_images = expected["visual_pos_masks"][0]
        deep = torch.stack(expected["deepstack_visual_embeds"])
        torch.testing.assert_close(prompt.layer_rows[:, at_images], deep, rtol=1e-4, atol=1e-4)
        assert not prompt.layer_rows[:, ~at_images].any()
    else:
        assert prompt.layer_rows is None


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_without_images_gives_the_ids_of_transformers_and_no_rows(name):
    chat = user_message("Hello there")
    prompt = encode(name, messages=json.dumps(chat))
    assert prompt.ids.tolist() == tiny(name).inputs(chat, [])["input_ids"][0].tolist()
    assert prompt.rows is None


@pytest.mark.parametrize("name", FAMILIES)
def test_an_encoded_prompt_sent_back_is_the_same_prompt(name):
    prompt = encode(name, messages=json.dumps(CHAT), images=FILES)
    again = encode(
        name,
        input_ids=torch.from_numpy(prompt.ids),
        input_embeds=prompt.rows,
        position_ids=None if prompt.position_ids is None else torch.from_numpy(prompt.position_ids),
        layer_embeds=prompt.layer_rows,
    )
    assert_same_prompt(prompt, again)


@pytest.mark.parametrize("name", FAMILIES)
def test_stages_given_all_images_at_once_give_the_bits_of_each_alone(name):
    prepared = stages(name).preprocess(PromptInput(messages=json.dumps(CHAT), images=FILES))
    features = VisionEncoder(tiny(name).settings())(prepared.pixel_values, prepared.image_layout)
    together = Projector(tiny(name).settings())(features, prepared.image_layout).image_features

    alone = encode(name, messages=json.dumps(CHAT), images=FILES)

    assert (prepared.pixel_values.ndim, prepared.pixel_values.dtype, features.ndim) == (4, torch.float32, 3)
    assert torch.equal(alone.rows[prepared.input_ids == tiny(name).model.config.image_token_id], together)


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_may_hold_one_placeholder_for_each_image_or_for_each_row(name):
    prompt = encode(name, text="<image>Which<image>", images=FILES[:2])
    assert_same_prompt(prompt, encode(name, input_ids=torch.from_numpy(prompt.ids), images=FILES[:2]))

    placeholder = tiny(name).model.config.image_token_id
    short = encode(name, input_ids=torch.tensor([5, placeholder, 6, -1]), images=FILES[:2])
    assert torch.equal(short.rows[short.ids == placeholder], prompt.rows[prompt.ids == placeholder])
    with pytest.raises(InvalidRequest, match=r"each of the 2 images .* got 3"):
        encode(name, input_ids=torch.tensor([placeholder] * 3), images=FILES[:2])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [(1, 1), (50, 1), (3, 3), (1, 3), (30_000, 1), (2, 9_001)])
def test_tiny_images_and_strips_are_encoded(name, size):
    prompt = encode(name, text="What?", images=[image_file(picture(*size))])
    assert prompt.rows.isfinite().all()
    assert tiny(name).model.config.image_token_id in prompt.ids


@pytest.mark.parametrize("name", ["idefics3", "llava", "internvl", "qwen3_vl"])
def test_normalised_pixels_give_the_prompt_of_their_image(name):
    edge = 48 if name == "idefics3" else 32
    image, processor = picture(edge, edge), tiny(name).processor.image_processor
    values = (torch.tensor(np.array(image)) / 255 - torch.tensor(processor.image_mean)) / torch.tensor(
        processor.image_std
    )
    encoder = PromptEncoder(tiny(name).settings(image_size=edge))

    expected = encoder.encode(PromptInput(text="What?", images=[image_file(image)]))
    prompt = encoder.encode(PromptInput(text="What?", pixel_values=values.permute(2, 0, 1)[None]))

    torch.testing.assert_close(prompt.rows, expected.rows, rtol=1e-3, atol=1e-3)
    with pytest.raises(InvalidRequest, match=r"pixel_values must .* got \[.*7, 7\]"):
        encoder.encode(PromptInput(text="What?", pixel_values=torch.zeros(1, 3, 7, 7)))


@pytest.mark.parametrize("name", ["idefics3", "llava_next", "internvl", "qwen2_5_vl", "qwen3_vl"])
def test_bfloat16_stays_close_to_float32(name):
    given = PromptInput(text="What?", images=FILES[:1])
    prompt = PromptEncoder(tiny(name).settings(dtype="bf16")).encode(given)
    exact = encode(name, text="What?", images=FILES[:1]).rows
    assert prompt.rows.dtype == torch.bfloat16
    assert (prompt.rows - exact).norm() < 0.05 * exact.norm()


def test_image_size_shrinks_the_images_of_a_family_without_such_a_setting():
    given = PromptInput(text="<image>", images=[image_file(picture(64, 32))])
    prepared = Stages.local(tiny("qwen3_vl").settings(image_size=32)).preprocess(given)
    assert prepared.image_layout.tolist() == [[32, 8, 2, 4]]


@pytest.mark.parametrize(
    ("tiles", "layout", "message"),
    [
        (2, [[1, 9, 0, 0]], "the 1 entries that image_layout describes, got 2"),
        (1, [[1, 8, 0, 0]], r"got the row \[1, 8, 0, 0\]"),
        (1, [[1, 9]], r"shape \[images, 4\], got \[1, 2\]"),
    ],
)
def test_the_tower_called_alone_checks_its_layout(tiles, layout, message):
    with pytest.raises(InvalidRequest, match=message):
        VisionEncoder(tiny("idefics3").settings())(torch.zeros(tiles, 3, 48, 48), torch.tensor(layout))


def test_a_text_model_refuses_images_in_every_stage():
    text_only = stages("byte_level")
    for call in (
        lambda: encode("byte_level", text="What?", images=FILES[:1]),
        lambda: text_only.preprocess(PromptInput(text="What?", images=FILES[:1])),
        lambda: text_only.encode_picture(FILES[0], 1),
        lambda: VisionEncoder(tiny("byte_level").settings())(torch.zeros(1, 3, 8, 8), torch.zeros(1, 4)),
        lambda: Projector(tiny("byte_level").settings())(torch.zeros(1, 4, 8), torch.zeros(1, 4)),
    ):
        with pytest.raises(InvalidRequest, match="byte_level is served as a text-only model"):
            call()


def test_an_unknown_family_is_refused_by_name_unless_vision_is_off(tmp_path):
    shutil.copytree(tiny("llava").folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"model_type": "vipllava"})
    with pytest.raises(SetupError, match=r"cannot read images for vipllava.*vision\.enabled = false"):
        VisionEncoder(tiny("llava").settings(model=str(tmp_path)))

    encoder = PromptEncoder(tiny("llava").settings(model=str(tmp_path), vision={"enabled": False}))
    assert encoder.encode(PromptInput(text="Hello")).ids.tolist() == encode("llava", text="Hello").ids.tolist()


def test_a_vision_setting_that_does_nothing_is_named(caplog):
    Preprocessor(tiny("llava").settings(vision={"feature_layer": -1, "feature_cache_mib": 1}))
    assert [message.split()[0] for message in caplog.messages] == ["vision.feature_layer"]
