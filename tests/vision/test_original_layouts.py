"""Checkpoints in their authors' layouts give the rows of the same weights in transformers' format."""

import json

import pytest
import torch
import transformers

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.inputs import PromptInput
from draftline.prompts.prompt import NO_ID
from draftline.prompts.text.tokenizer import ChatTokenizer
from tests.support.tiny_vision import PINPOINTS, image_file, picture, tiny, user_message
from tests.vision.original_layouts import tower_folder, write_original_internvl, write_original_llava

IMAGE = picture(90, 50)
CHAT = user_message(None, "What is this?")


def settings(folder, **values):
    return Settings(model=str(folder), target_device="cpu", **values)


def encode(folder, **values):
    given = PromptInput(messages=json.dumps(CHAT), images=[image_file(IMAGE)])
    return PromptEncoder(settings(folder, **values)).encode(given)


def image_rows_of_transformers(name, **replaced):
    inputs = dict(tiny(name).inputs(CHAT, [IMAGE])) | replaced
    rows = tiny(name).decoder_inputs(inputs)["inputs_embeds"]
    return rows[inputs["input_ids"] == tiny(name).model.config.image_token_id]


@pytest.mark.parametrize(("name", "with_tower"), [("llava", False), ("llava", True), ("llava_next", True)])
def test_original_llava_loads_as_it_is(tmp_path, name, with_tower):
    prompt = encode(write_original_llava(tmp_path, name, with_tower))
    torch.testing.assert_close(prompt.rows[prompt.ids == NO_ID], image_rows_of_transformers(name))


def test_original_llava_gets_its_prompt_format_and_no_image_token(tmp_path):
    prompt = encode(write_original_llava(tmp_path))
    tokenizer = ChatTokenizer(settings(tmp_path))
    after_image = tokenizer.encode("\nWhat is this? ASSISTANT:", add_special_tokens=False)
    assert prompt.ids.tolist().count(1) == 1
    assert tokenizer.decode(prompt.ids[: -16 - len(after_image)]).endswith("questions. USER: ")
    assert prompt.ids[-16 - len(after_image) :].tolist() == [NO_ID] * 16 + after_image


def test_original_llava_takes_a_developer_for_the_system_and_has_no_tools(tmp_path):
    template = ChatTokenizer(settings(write_original_llava(tmp_path))).template
    chat = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert template.render(chat) == "Be brief. USER: Hi ASSISTANT:"
    with pytest.raises(InvalidRequest, match=r"messages\[2\] would be lost: .* a tool turn only after tool_calls"):
        template.render([*chat, {"role": "tool", "content": "3"}])


def test_original_llava_may_give_its_grid_as_text(tmp_path):
    grid = str([(width, height) for height, width in PINPOINTS])
    prompt = encode(write_original_llava(tmp_path, "llava_next", True, image_grid_pinpoints=grid))
    torch.testing.assert_close(prompt.rows[prompt.ids == NO_ID], image_rows_of_transformers("llava_next"))


def test_original_llava_pads_to_a_square_when_its_config_says_so(tmp_path):
    padding = transformers.LlavaImageProcessorPil.from_pretrained(tower_folder(), do_pad=True)
    expected = image_rows_of_transformers("llava", pixel_values=padding(IMAGE, return_tensors="pt").pixel_values)
    prompt = encode(write_original_llava(tmp_path, image_aspect_ratio="pad"))
    torch.testing.assert_close(prompt.rows[prompt.ids == NO_ID], expected)


def test_original_llava_keeps_the_class_token_when_its_config_says_so(tmp_path):
    prompt = encode(write_original_llava(tmp_path, mm_vision_select_feature="cls_patch"))
    torch.testing.assert_close(prompt.rows[prompt.ids == NO_ID][1:], image_rows_of_transformers("llava"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mm_projector_type": "c_abstractor"}, r"'c_abstractor'; set vision\.projector"),
        ({"image_aspect_ratio": "anyres_max_9"}, "got anyres_max_9"),
        ({"s2": True}, r"several scales \(s2\)"),
        ({"mm_vision_tower": "/no/such/clip"}, r"set vision\.tower"),
        ({"mm_vision_tower": "torch.nn:Identity"}, "must be a folder or a hub id"),
    ],
)
def test_an_original_llava_that_cannot_run_is_refused_at_start(tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        PromptEncoder(settings(write_original_llava(tmp_path, **config)))


@pytest.mark.parametrize("name", ["internvl", "internvl_llama"])
def test_original_internvl_gives_the_whole_prompt_of_transformers(tmp_path, name):
    inputs = tiny(name).inputs(CHAT, [IMAGE])
    prompt = encode(write_original_internvl(tmp_path, name))
    assert prompt.ids.tolist() == inputs["input_ids"][0].tolist()
    torch.testing.assert_close(prompt.rows, tiny(name).decoder_inputs(inputs)["inputs_embeds"][0])


def test_original_internvl_leaves_out_the_thumbnail_when_its_config_says_so(tmp_path):
    prompt = encode(write_original_internvl(tmp_path, "internvl", use_thumbnail=False))
    rows = prompt.rows[prompt.ids == tiny("internvl").model.config.image_token_id]
    torch.testing.assert_close(rows, image_rows_of_transformers("internvl")[:-4], rtol=1e-4, atol=1e-4)


def test_original_internvl_takes_tiles_of_its_forced_size(tmp_path):
    oracle = tiny("internvl")
    prompt = encode(write_original_internvl(tmp_path, "internvl", force_image_size=48))
    size = {"height": 48, "width": 48}
    tiles = oracle.processor.image_processor(IMAGE, size=size, crop_to_patches=True, return_tensors="pt").pixel_values
    expected = oracle.model.model.get_image_features(tiles).pooler_output.flatten(0, 1)
    torch.testing.assert_close(prompt.rows[prompt.ids == oracle.model.config.image_token_id], expected)
