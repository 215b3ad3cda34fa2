"""Which stages a request reaches, the feature cache, and the limits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import pytest
import torch

from draftline.errors import InvalidRequest
from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.feature_cache import FeatureCache
from draftline.prompts.inputs import PromptInput
from tests.support.tiny_models import save_tiny_model
from tests.support.tiny_vision import HIDDEN, image_file, picture, tiny

FILES = [image_file(picture(20, 20, seed)) for seed in range(8)]


def watched(stages, **settings):
    """An encoder, and the names of the stages that it has called."""
    calls = []

    def recording(name):
        def stage(*arguments):
            calls.append(name)
            return getattr(stages, name)(*arguments)

        return stage

    stand_ins = Stages(*(recording(field.name) for field in fields(Stages)))
    return PromptEncoder(tiny("idefics3").settings(image_size=48, **settings), stand_ins), calls


@pytest.mark.parametrize(
    ("inputs", "called", "has_rows"),
    [
        ({"input_ids": torch.tensor([3, 4])}, [], False),
        ({"input_embeds": torch.ones(2, HIDDEN)}, [], True),
        ({"text": "Hello", "images": []}, ["preprocess"], False),
        ({"input_ids": torch.tensor([-1]), "image_features": torch.ones(1, HIDDEN)}, ["fuse"], True),
        ({"text": "Hello", "images": FILES[:1]}, ["preprocess", "encode_picture", "fuse"], True),
    ],
)
def test_only_the_needed_stages_run(stages, inputs, called, has_rows):
    encoder, calls = watched(stages)
    prompt = encoder.encode(PromptInput(**inputs))
    assert (calls, prompt.rows is not None, prompt.ids.dtype) == (called, has_rows, np.int32)


@pytest.mark.parametrize(("cache_mib", "tower_runs"), [(1, 3), (0, 4)])
def test_an_image_seen_before_skips_the_tower(stages, encode, cache_mib, tower_runs):
    encoder, calls = watched(stages, vision={"feature_cache_mib": cache_mib})
    for images in ([FILES[0], FILES[1], FILES[0]], [FILES[2], FILES[1]]):
        prompt = encoder.encode(PromptInput(text="Which?", images=images))
        assert torch.equal(prompt.rows, encode(text="Which?", images=images).rows)
        prompt.rows.zero_()
    assert calls.count("encode_picture") == tower_runs


def test_another_salt_does_not_find_an_image_in_the_cache(stages):
    encoder, calls = watched(stages)
    for salt, tower_runs in (("", 1), ("one", 2), ("two", 3), ("one", 3)):
        encoder.encode(PromptInput(text="Which?", images=FILES[:1]), salt)
        assert calls.count("encode_picture") == tower_runs


def test_one_buffer_in_two_shapes_is_two_images(stages):
    encoder, calls = watched(stages)
    buffer = torch.from_numpy(np.array(picture(96, 32)))
    wide, tall, again = (
        encoder.encode(PromptInput(text="<image>", image_pixels=buffer.view(1, *shape, 3)))
        for shape in ((32, 96), (96, 32), (32, 96))
    )
    assert calls.count("encode_picture") == 2
    assert not torch.equal(wide.rows, tall.rows)
    assert torch.equal(wide.rows, again.rows)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (50, 1), (3, 50)])
def test_decoded_pixels_equal_their_file_whatever_their_shape(encode, size):
    image = picture(*size)
    prompt = encode(text="What?", image_pixels=torch.from_numpy(np.array(image))[None])
    assert torch.equal(prompt.rows, encode(text="What?", images=[image_file(image)]).rows)


def test_the_cache_drops_the_least_recently_used():
    cache = FeatureCache(capacity_bytes=100)
    for key in (b"a", b"b", b"a"):
        cache.put(key, torch.zeros(10))
    cache.get(b"a")
    cache.put(b"c", torch.zeros(10))
    cache.put(b"too large", torch.zeros(26))
    assert [key for key in (b"a", b"b", b"c", b"too large") if cache.get(key) is not None] == [b"a", b"c"]
    assert cache.used_bytes == 80


@pytest.mark.parametrize("name", ["idefics3", "llava"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_requests_from_many_threads_equal_their_solo_runs(name, device):
    encoder = PromptEncoder(tiny(name).settings(target_device=device, vision={"feature_cache_mib": 0}))
    requests = [PromptInput(text=f"<|im_end|> {index}", images=[file]) for index, file in enumerate(FILES * 2)]
    with ThreadPoolExecutor(8) as pool:
        prompts = list(pool.map(encoder.encode, requests))
    assert all(
        torch.equal(prompt.rows, encoder.encode(given).rows) for prompt, given in zip(prompts, requests, strict=True)
    )


@pytest.mark.parametrize(
    ("limit", "inputs", "message"),
    [
        ({"max_images": 2}, {"text": "a", "images": FILES[:3]}, "3 images came"),
        ({"max_prompt_bytes": 5}, {"text": "ééé"}, "text_input has 6 bytes"),
        ({"max_prompt_bytes": 5}, {"messages": "[    ]"}, "messages has 6 bytes"),
        ({"max_embedding_bytes": 511}, {"input_embeds": torch.ones(2, HIDDEN)}, "input_embeds has 512 bytes"),
        ({"max_embedding_bytes": 511}, {"text": "a", "image_features": torch.ones(2, HIDDEN)}, "has 512 bytes"),
        ({"max_image_pixels": 19}, {"text": "a", "image_pixels": torch.zeros(1, 4, 5, 3).byte()}, "5x4 pixels"),
    ],
)
def test_a_limit_refuses_before_any_stage_runs(stages, limit, inputs, message):
    encoder, calls = watched(stages, limits=limit)
    ((name, value),) = limit.items()
    with pytest.raises(InvalidRequest, match=rf"{message}, above limits\.{name} \({value}\)"):
        encoder.encode(PromptInput(**inputs))
    assert not calls


def test_images_that_overfill_the_context_are_refused_before_the_rest_are_read():
    encoder = PromptEncoder(tiny("idefics3").settings(engine={"max_context": 100}))
    with pytest.raises(InvalidRequest, match="first 2 images take 180 tokens, but the context holds 100"):
        encoder.encode(PromptInput(text="a", images=[*FILES[:2], b"never read"]))


@pytest.mark.parametrize(
    ("text", "context", "message"),
    [
        ("<image><image>", 100, "2 image markers, but 1 images came"),
        ("word " * 40_000, 100, "the prompt has at least"),
        ("a", 50, "image 1 takes 90 tokens, but the context holds 50"),
    ],
    ids=["markers", "text", "picture"],
)
def test_no_tower_runs_for_a_prompt_that_cannot_be_served(text, context, message):
    settings = tiny("idefics3").settings(engine={"max_context": context})
    encoder = PromptEncoder(settings, Stages.local(settings, lambda *_: pytest.fail("the tower ran")))
    with pytest.raises(InvalidRequest, match=message):
        encoder.encode(PromptInput(text=text, images=FILES[:1]))


def test_a_prompt_may_fill_a_context_that_yarn_has_stretched(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
    save_tiny_model(tmp_path, rope_parameters=yarn)
    encoder = PromptEncoder(tiny("byte_level").settings(model=str(tmp_path)))
    assert len(encoder.encode(PromptInput(input_ids=torch.ones(2000, dtype=torch.int32)))) == 2000
    with pytest.raises(InvalidRequest, match="2049 tokens, but the context holds 2048"):
        encoder.encode(PromptInput(input_ids=torch.ones(2049, dtype=torch.int32)))
