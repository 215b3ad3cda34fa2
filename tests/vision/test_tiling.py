"""Resizing and tiling in torch give Pillow's pixels, bit for bit."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftline.config import Settings
from draftline.models.vision.families import find_family
from draftline.models.vision.resample import FILTERS, resize
from draftline.prompts.inputs import PromptInput
from draftline.prompts.preprocessor import Preprocessor
from tests.support.tiny_vision import image_file, picture, real_processor, tiny, user_message

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
edges = st.integers(1, 150)


@pytest.mark.parametrize("device", DEVICES)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(size=st.tuples(edges, edges), new_size=st.tuples(edges, edges), resample=st.sampled_from(list(FILTERS)))
@example(size=(3000, 9), new_size=(2048, 5), resample=1)
@example(size=(9, 3000), new_size=(20, 700), resample=1)
@example(size=(7, 700), new_size=(3, 2600), resample=3)
def test_resize_is_pillows(device, size, new_size, resample):
    image = picture(*size)
    pixels = torch.from_numpy(np.array(image)).to(device).permute(2, 0, 1)
    resized = resize(pixels, new_size[1], new_size[0], resample).permute(1, 2, 0)
    np.testing.assert_array_equal(resized.cpu().numpy(), np.array(image.resize(new_size, resample)))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(width=st.integers(4, 400), height=st.integers(4, 400), longest_edge=st.sampled_from([30, 48, 100, 144]))
def test_idefics3_tiles_are_the_processors(width, height, longest_edge):
    image = picture(width, height)
    expected = tiny("idefics3").processor.image_processor(
        [image], size={"longest_edge": longest_edge}, return_row_col_info=True, return_tensors="pt"
    )
    tiles, layout = find_family(tiny("idefics3").settings(image_size=longest_edge)).slice_image(image)
    assert torch.equal(tiles, expected["pixel_values"][0])
    assert (layout.height, layout.width) == (expected["rows"][0][0], expected["cols"][0][0])


@pytest.mark.real_weights
@pytest.mark.parametrize("device", DEVICES)
def test_a_photo_for_the_real_smolvlm_gives_the_processors_ids_and_pixels(device):
    name, image = "HuggingFaceTB/SmolVLM-500M-Instruct", picture(640, 480)
    processor = real_processor(name)
    text = processor.apply_chat_template(user_message(None, "What is this?"), add_generation_prompt=True)
    expected = processor(text=text, images=[image], return_tensors="pt")

    preprocessor = Preprocessor(Settings(model=name, target_device=device))
    prepared = preprocessor(PromptInput(text="What is this?", images=[image_file(image)]))

    assert prepared.input_ids.tolist() == expected["input_ids"][0].tolist()
    assert prepared.pixel_values.device.type == device
    assert torch.equal(prepared.pixel_values.cpu(), expected["pixel_values"][0])
