"""Every way of placing rows in a prompt."""

import numpy as np
import pytest
import torch

from draftline.errors import InvalidRequest
from draftline.prompts.edits import EditResolver
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.fuser import FuserInput
from draftline.prompts.inputs import PromptInput
from tests.support.tiny_vision import HIDDEN, VOCAB, image_file, picture, tiny

FIRST, SECOND = (image_file(picture(20, 20, seed)) for seed in (1, 2))
ROWS = torch.randn(6, HIDDEN, generator=torch.Generator().manual_seed(0))
ids = torch.tensor


@pytest.fixture
def table():
    return tiny("idefics3").model.get_input_embeddings().weight


@pytest.fixture
def image_id():
    return tiny("idefics3").model.config.image_token_id


def test_swapping_images_swaps_their_rows(encode, image_id):
    prompt, swapped = (encode(text="<image> or <image>?", images=pair) for pair in ([FIRST, SECOND], [SECOND, FIRST]))
    rows = prompt.rows[prompt.ids == image_id]
    assert not torch.equal(prompt.rows, swapped.rows)
    assert torch.equal(swapped.rows[swapped.ids == image_id], rows.roll(9, dims=0))


@pytest.mark.parametrize(("markers", "images"), [(3, 2), (1, 2), (2, 0)])
def test_markers_and_images_must_pair_up(encode, markers, images):
    with pytest.raises(InvalidRequest, match=f"{markers} image markers.* but {images} images"):
        encode(text="<image>" * markers, images=[FIRST] * images)


def test_a_callers_features_take_the_place_of_the_images(encode, image_id):
    expected = encode(text="<image><image> Which?", images=[FIRST, SECOND])
    features = expected.rows[expected.ids == image_id]
    for source in ({"text": "<image><image> Which?"}, {"input_ids": torch.from_numpy(expected.ids)}):
        prompt = encode(image_features=features, **source)
        np.testing.assert_array_equal(prompt.ids, expected.ids)
        assert torch.equal(prompt.rows, expected.rows)


def test_a_text_model_takes_features_at_ids_of_minus_one():
    model = tiny("byte_level")
    prompt = PromptEncoder(model.settings()).encode(
        PromptInput(input_ids=ids([-1, 5, -1, -1]), image_features=ROWS[:3])
    )
    assert torch.equal(prompt.rows, torch.stack([ROWS[0], model.model.model.embed_tokens.weight[5], *ROWS[1:3]]))


def test_ids_past_the_vocabulary_take_table_rows_in_any_order(encode, table):
    prompt = encode(input_ids=ids([VOCAB + 4, 7, VOCAB, VOCAB + 4]), prompt_embedding_table=ROWS.half())
    rounded = ROWS.half().float()
    assert prompt.ids.tolist() == [-1, 7, -1, -1]
    assert torch.equal(prompt.rows, torch.stack([rounded[4], table[7], rounded[0], rounded[4]]))


def test_markers_in_text_share_a_table_in_order(encode):
    prompt = encode(text="<image> and <image>", prompt_embedding_table=ROWS)
    assert torch.equal(prompt.rows[prompt.ids == -1], ROWS)
    assert prompt.ids.tolist()[2:6] == [-1, -1, -1, prompt.ids[0]]


def test_a_table_and_images_go_together(encode, image_id):
    prompt = encode(input_ids=ids([VOCAB + 1, image_id, VOCAB]), images=[FIRST], prompt_embedding_table=ROWS)
    assert torch.equal(prompt.rows[[0, -1]], ROWS[[1, 0]])
    assert torch.equal(prompt.rows[1:-1], encode(text="<image>", images=[FIRST]).rows)


def test_weights_mix_tokens_with_a_feature_row_for_every_position(encode, table):
    tokens, text_weights, feature_weights = ids([3, 4, 5, 6, 7, 8]), torch.linspace(0, 1, 6), torch.linspace(2, -1, 6)
    prompt = encode(input_ids=tokens, image_features=ROWS, text_weights=text_weights, feature_weights=feature_weights)
    torch.testing.assert_close(prompt.rows, text_weights[:, None] * table[tokens] + feature_weights[:, None] * ROWS)


def test_weights_mix_tokens_with_the_features_at_placeholders(encode, table, image_id):
    weights = {"text_weights": torch.tensor([2.0, 0.25, 9.0]), "feature_weights": torch.tensor([9.0, 0.75, 3.0])}
    prompt = encode(input_ids=ids([3, image_id, -1]), image_features=ROWS[:2], **weights)
    expected = [2 * table[3], 0.25 * table[image_id] + 0.75 * ROWS[0], 3 * ROWS[1]]
    torch.testing.assert_close(prompt.rows, torch.stack(expected))


def test_edits_change_token_rows_and_not_features(encode, table, image_id):
    edits = EditResolver(tiny("idefics3").settings()).resolve(None, ids([3, image_id]), ROWS[:2], ids([4]), ROWS[2:3])
    prompt = encode(input_ids=ids([3, 4, image_id, 5]), image_features=ROWS[5:], edits=edits)
    assert torch.equal(prompt.rows, torch.stack([ROWS[0], table[4] + ROWS[2], ROWS[5], table[5]]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bfloat16_embeddings_keep_their_bits(dtype):
    rows = torch.tensor([[70000, 1e-20] * (HIDDEN // 2)], dtype=torch.bfloat16)
    prompt = PromptEncoder(tiny("byte_level").settings(dtype=dtype)).encode(PromptInput(input_embeds=rows))
    assert prompt.ids.tolist() == [-1]
    assert prompt.rows.dtype == getattr(torch, dtype)
    assert torch.equal(prompt.rows.float(), rows.float())


def test_a_value_too_large_for_the_models_dtype_is_refused():
    encoder = PromptEncoder(tiny("byte_level").settings(dtype="float16"))
    with pytest.raises(InvalidRequest, match=r"finite in float16, got 70000\.0 at \[0, 0\]"):
        encoder.encode(PromptInput(input_embeds=torch.full((1, HIDDEN), 70000.0)))


def test_the_fuser_called_alone_looks_up_ids_and_passes_embeddings_through(stages, table):
    assert torch.equal(stages.fuse(FuserInput(input_ids=ids([3, 9]))).rows, table[[3, 9]])
    assert torch.equal(stages.fuse(FuserInput(input_embeds=ROWS)).rows, ROWS)
    with pytest.raises(InvalidRequest, match="got neither"):
        stages.fuse(FuserInput())


def spoiled(value):
    rows = ROWS.clone()
    rows[4, 2] = value
    return rows


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "exactly one of .* got none"),
        ({"text": "a", "input_ids": ids([1])}, "got text_input and input_ids"),
        ({"text": "a", "messages": "[]"}, "got text_input and messages"),
        ({"text": ""}, "at least 1 token, got 0"),
        ({"input_ids": ids([1] * 2049)}, "2049 tokens, but the context holds 2048"),
        ({"input_ids": ids([1, VOCAB])}, rf"between -1 and {VOCAB - 1}, got {VOCAB} at \[1\]"),
        ({"input_ids": ids([-2])}, "got -2"),
        ({"input_ids": ids([1, -1])}, "1 image markers or ids of -1, but 0 images"),
        ({"input_ids": ids([1.5])}, "must hold integers, got float32"),
        ({"input_ids": ids([[1]])}, r"input_ids must have shape \[L\], got \[1, 1\]"),
        ({"input_embeds": ROWS[:, :9]}, r"input_embeds must have shape \[L, 64\], got \[6, 9\]"),
        ({"input_embeds": ROWS[:0]}, r"got \[0, 64\]"),
        ({"input_embeds": ROWS.long()}, "must hold floats, got int64"),
        ({"input_embeds": spoiled(torch.nan)}, r"input_embeds .* got nan at \[4, 2\]"),
        ({"input_embeds": ROWS, "input_ids": ids([1, 2])}, r"input_ids must have shape \[6\], got \[2\]"),
        ({"input_embeds": ROWS, "images": [FIRST]}, "cannot be combined with image"),
        ({"input_embeds": ROWS, "position_ids": torch.zeros(3, 6).int()}, "multimodal RoPE"),
        ({"input_embeds": ROWS, "layer_embeds": ROWS[None, :5]}, r"\[n, 6, 64\], got \[1, 5, 64\]"),
        ({"input_embeds": ROWS, "layer_embeds": ROWS.expand(4, -1, -1)}, "at most 3 layers, got 4"),
        ({"input_ids": ids([1]), "layer_embeds": ROWS[None, :1]}, "must come with input_embeds"),
        ({"text": "<image>", "image_features": spoiled(-torch.inf)}, r"image_features .* got -inf at \[4, 2\]"),
        ({"text": "no marker", "image_features": ROWS}, "6 rows, but the prompt has 0 placeholders"),
        ({"text": "<image>" * 4, "image_features": ROWS}, "6 rows, but the prompt has 4 placeholders"),
        ({"input_ids": ids([-1] * 3), "image_features": ROWS}, "6 rows, but the prompt has 3 placeholders"),
        ({"text": "<image>", "image_features": ROWS, "images": [FIRST]}, "got image and image_features"),
        ({"input_ids": ids([VOCAB + 6]), "prompt_embedding_table": ROWS}, f"and {VOCAB + 5}, got {VOCAB + 6}"),
        ({"text": "no marker", "prompt_embedding_table": ROWS}, "to place its 6 rows, got none"),
        ({"input_ids": ids([1]), "text_weights": torch.ones(1)}, "got no feature_weights"),
        (
            {"input_ids": ids([1]), "text_weights": torch.ones(2), "feature_weights": torch.ones(1)},
            r"text_weights must have shape \[1\], got \[2\]",
        ),
        ({"text": "a", "images": [FIRST, b"\0"]}, "image 2 must be"),
        ({"text": "a", "image_pixels": torch.zeros(1, 3, 8, 8).byte()}, r"\[n, h, w, 3\], got \[1, 3, 8, 8\]"),
        ({"text": "a", "image_pixels": torch.zeros(1, 8, 8, 3)}, "must be uint8, got float32"),
        ({"text": "a", "pixel_values": torch.full((1, 3, 48, 48), torch.nan)}, "pixel_values .* got nan"),
    ],
)
def test_bad_inputs_say_what_was_expected_and_what_came(encode, inputs, message):
    with pytest.raises(InvalidRequest, match=message):
        encode(**inputs)


@pytest.mark.parametrize(
    ("positions", "message"),
    [(torch.zeros(3, 5), r"\[3, 6\], got \[3, 5\]"), (torch.full((3, 6), 2048), "between 0 and 2047, got 2048")],
)
def test_bad_positions_are_named(positions, message):
    encoder = PromptEncoder(tiny("qwen2_5_vl").settings())
    with pytest.raises(InvalidRequest, match=f"position_ids .*{message}"):
        encoder.encode(PromptInput(input_embeds=ROWS, position_ids=positions.int()))
