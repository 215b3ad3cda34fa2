"""What the client sends, and what it refuses before sending."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from draftline.config.limits import Limits
from draftline.prompts.images import read_image
from draftline_client import InvalidRequestError, Options
from draftline_client.inputs import generation_inputs, prompt_inputs, word_list


def sent(prompt="Hi", **options):
    return generation_inputs(prompt, options, stream=False)


def test_importing_the_client_loads_no_torch():
    program = (
        "import sys; from draftline_client import Client; sys.exit(bool({'torch', 'draftline'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_wires_surprising_defaults_are_overridden():
    assert sent()["exclude_input_in_output"].item() and "top_p" not in sent()
    assert sent(temperature=0.7)["top_p"].item() == 1
    assert sent(temperature=0.7)["seed"].item() != sent(temperature=0.7)["seed"].item()
    assert sent(temperature=0.7, seed=2**64 - 1)["seed"].item() == 2**64 - 1


def test_none_means_not_given():
    assert sent(**dict.fromkeys(Options.__annotations__)).keys() == sent().keys()


def test_word_lists_join_ids_and_pad_offsets():
    assert word_list([[5, 6], [], [9]]).tolist() == [[5, 6, 9], [2, 3, -1]]
    assert word_list([]).shape == (2, 0)


def test_runs_of_ids_may_be_arrays():
    for runs in (np.array([[5, 6]]), torch.tensor([[5, 6]])):
        assert sent(stop_ids=runs)["stop_words_list"].tolist() == [[[5, 6], [2, -1]]]


def test_a_schema_given_as_json_is_not_dropped():
    inputs = sent(json={"type": "array"})
    assert inputs["guided_decoding_guide_type"].item() == b"json_schema"
    assert inputs["guided_decoding_guide"].item() == b'{"type": "array"}'


def test_a_lone_word_is_not_split_into_letters():
    assert sent(stop_words="END")["stop_words"].tolist() == [[b"END"]]


def test_embeddings_keep_their_dtype_whatever_their_layout():
    rows = torch.randn(1, 8, 3, requires_grad=True).transpose(1, 2)
    assert np.array_equal(sent(None, input_embeds=rows)["input_embeds"], rows.detach())
    assert np.array_equal(sent(None, input_embeds=rows.half())["input_embeds_fp16"], rows.detach().half())
    bits = sent(None, input_embeds=rows.bfloat16())["input_embeds_bf16"]
    assert torch.equal(torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16), rows.bfloat16())


def test_a_pil_image_keeps_its_orientation():
    image = Image.new("CMYK", (6, 4))
    image.getexif()[274] = 8
    received = Image.open(io.BytesIO(sent(images=[image])["image"].item()))
    assert (received.size, received.getexif()[274]) == ((6, 4), 8)


@pytest.mark.parametrize("mode", ["L", "P", "I", "F", "PA", "RGBX", "CMYK", "HSV", "LAB"])
def test_a_pil_image_of_any_mode_arrives_as_it_looks(mode):
    file = sent(images=[Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode)])["image"].item()
    assert np.abs(np.array(read_image(file, "image", Limits())) - 102.0).max() <= 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_tokens": 2**40}, "max_tokens must hold INT32"),
        ({"max_tokens": 1.5}, "max_tokens must hold INT32"),
        ({"seed": -1}, "seed must hold UINT64"),
        ({"temperature": "warm"}, "temperature must hold FP32"),
        ({"input_ids": [[1], [2]]}, r"input_ids must have shape \[L\], got \[2, 1\]"),
        ({"input_embeds": np.zeros(4)}, r"input_embeds must have shape \[L, H\]"),
        ({"stop_words": [3]}, "stop_words must hold text"),
        ({"max_tokens": "5"}, "max_tokens must hold INT32"),
        ({"stop_ids": [5, 6]}, "stop_ids must be lists of ids"),
        ({"bad_ids": [[1.5]]}, "bad_ids must be lists of ids"),
        ({"logit_bias": [1.0]}, "logit_bias must be a dict"),
        ({"images": [b""]}, "an image is empty"),
        ({"images": [os.devnull, "https://images.test/a.png"]}, f"image {os.devnull} is empty"),
        ({"images": [3]}, "an image must be"),
        ({"messages": [{"content": b"bytes"}]}, "messages"),
        ({"json": True, "regex": "a"}, "one guide at most"),
    ],
)
def test_a_value_that_cannot_be_sent_is_named(options, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        sent(**options)


def test_a_misspelt_option_suggests_the_nearest():
    with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
        sent(max_token=3)
    with pytest.raises(TypeError, match="take only the prompt"):
        prompt_inputs("Hi", {"json": True})
