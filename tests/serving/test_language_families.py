"""Families behind the real server, each drafting with its own MTP layer or assistant in another process."""

import pytest

from tests.support.engine import random_ids
from tests.support.server import Server
from tests.support.tiny_gemmas import write_assistant
from tests.support.tiny_hybrids import HybridMtp, write_hybrid
from tests.support.tiny_latents import LatentMtp, write_latent
from tests.support.tiny_models import oracle_ids
from tests.support.tiny_vision import generate, image_file, picture, tiny, user_message

HEADS = {
    "hybrid": lambda folder: HybridMtp(write_hybrid(folder, has_experts=True)),
    "latent": lambda folder: LatentMtp(write_latent(folder, "glm4_moe_lite")),
}
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("device", DEVICES)
def test_the_split_placement(tmp_path, name, device):
    (head := HEADS[name](tmp_path)).save(tmp_path)
    options = {
        "input_ids": (prompt := random_ids(45)),
        "max_tokens": 24,
        "ignore_eos": True,
        "return_cached_tokens": True,
    }
    sizes = {"engine__max_batch_size": 2, "engine__max_batch_tokens": 32, "speculation__num_draft_tokens": 3}
    with Server(tmp_path, "auto", target_device=device, dtype="float32", **sizes) as server:
        greedy = server.client.generate(**options)
        plain, drafted = (
            server.client.generate(**options, temperature=4.0, seed=1, num_draft_tokens=k) for k in (0, 3)
        )

    assert greedy.token_ids == oracle_ids(head._target[0], prompt, 24)
    assert drafted.token_ids == plain.token_ids
    assert 0 < drafted.accepted_draft_tokens < drafted.draft_tokens
    assert drafted.cached_tokens == 32


@pytest.mark.parametrize("device", DEVICES)
def test_gemma_4_with_a_picture_and_its_assistant_beside_the_target(tmp_path, device):
    gemma, chat, image = tiny("gemma4_moe"), user_message(None, "Which colour is this?"), picture(90, 50)
    write_assistant(tmp_path, gemma.model)
    options = {"messages": chat, "images": [image_file(image)], "max_tokens": 24, "ignore_eos": True}
    sizes = {"engine__max_batch_size": 2, "engine__max_batch_tokens": 70, "speculation__num_draft_tokens": 3}
    with Server(gemma.folder, tmp_path, target_device=device, dtype="float32", **sizes) as server:
        greedy = server.client.generate(**options)
        plain, drafted = (
            server.client.generate(**options, temperature=8.0, seed=1, num_draft_tokens=k) for k in (0, 3)
        )

    assert greedy.token_ids == generate(gemma, 24, **gemma.inputs(chat, [image]))
    assert drafted.token_ids == plain.token_ids
    assert 0 < drafted.accepted_draft_tokens < drafted.draft_tokens
