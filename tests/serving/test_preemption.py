"""Through Triton, under a pool small enough to preempt, each request gets the answer of plain decoding alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.engine.conftest import TREE
from tests.support.engine import random_ids
from tests.support.server import Server, wait_for
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_vision import user_message

PLACEMENTS = {"split": False, "colocated": True}


def check_crowd(server, requests, tolerance):
    """Returns the answers given together."""

    def ask(options, **more):
        return server.client.generate(**options, return_log_probs=True, **more)

    alone = [ask(options, num_draft_tokens=0) for options in requests]
    with ThreadPoolExecutor(len(requests)) as threads:
        together = list(threads.map(ask, requests))
    for found, expected in zip(together, alone, strict=True):
        assert found.token_ids == expected.token_ids
        np.testing.assert_allclose(found.log_probs, expected.log_probs, rtol=0, atol=tolerance)
    wait_for(lambda: any(count for name, count in server.metrics().items() if "preemptions_total" in name), 20)
    wait_for(lambda: server.client.status()["used_blocks"] == 0)
    return together


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("drafter", "placement"),
    [*((name, "split") for name in ("model", "ngram", "eagle", "vanilla", "tree")), ("eagle", "colocated")],
)
def test_every_kind_of_request(target, photo, tmp_path, device, drafter, placement):
    config, draft = target.text.config, {"model": target.draft_folder, "ngram": "ngram"}.get(drafter)
    draft = draft or TinyHead("draftline", target.text, 3 if drafter == "vanilla" else 1).save(target.folder, tmp_path)
    token_bytes = (
        2
        * (config.num_hidden_layers + 1)
        * config.num_key_value_heads
        * config.head_dim
        * (4 if device == "cpu" else 2)
    )
    settings = {
        "engine__kv_cache_gib": 720 * token_bytes / 2**30,
        "engine__max_batch_size": 8,
        "engine__max_batch_tokens": 64,
    }
    settings |= {"speculation__tree": TREE} if drafter == "tree" else {}
    kinds = [
        {"input_ids": random_ids(9, 1)},
        {"messages": user_message(None, "What is this?"), "images": [photo]},
        {"input_ids": random_ids(9, 2), "temperature": 2.0, "top_p": 0.9, "seed": 3},
        {"input_embeds": np.random.default_rng(0).normal(size=(9, config.hidden_size)).astype(np.float32) / 4},
        {"input_ids": random_ids(9, 3), "repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"input_ids": random_ids(9, 4), "regex": "[a-z ]{4000}"},
    ]
    requests = [kind | {"max_tokens": 200, "ignore_eos": True} for kind in kinds]

    with Server(target.folder, draft, colocate=PLACEMENTS[placement], target_device=device, **settings) as server:
        check_crowd(server, requests, tolerance=1e-4 if device == "cpu" else 0)


@pytest.mark.gpu
@pytest.mark.real_weights
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_default_model_on_photos(shared, placement):
    """The pool holds three of the prompts, but not their answers."""
    photos = sorted((shared / "data" / "eval" / "images").glob("coco-*.jpg"))[:12]
    chat = user_message(None, "Describe this photo in detail.")
    requests = [{"messages": chat, "images": [photo], "max_tokens": 500, "ignore_eos": True} for photo in photos]
    settings = {"target_device": "cuda", "engine__kv_cache_gib": 0.16, "engine__max_batch_size": 16}

    with Server(
        "HuggingFaceTB/SmolVLM-500M-Instruct", "auto", colocate=PLACEMENTS[placement], threads=None, **settings
    ) as server:
        answers = check_crowd(server, requests, tolerance=0)
        print({name: count for name, count in server.metrics().items() if "preemptions" in name}, answers[0].text[:300])

    assert all(answer.tokens_per_round > 1.5 for answer in answers)
    assert len({answer.text for answer in answers}) == len(photos)
