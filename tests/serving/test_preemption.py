"""Through Triton, under a pool small enough to preempt, each request gets the answer of plain decoding alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.engine.conftest import TREE
from tests.support.engine import random_ids
from tests.support.server import Server, wait_for
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_vision import user_message

SMOLVLM = "HuggingFaceTB/SmolVLM-500M-Instruct"
PLACEMENTS = {"split": False, "colocated": True}
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL_BATCHES = {"engine__max_batch_size": 8, "engine__max_batch_tokens": 64}


def plain_and_alone(server, requests):
    return [server.client.generate(**options, return_log_probs=True, num_draft_tokens=0) for options in requests]


def check_crowd(server, requests, expected, tolerance):
    def ask(options):
        return server.client.generate(**options, return_log_probs=True)

    def answers_if_preempted():
        with ThreadPoolExecutor(len(requests)) as threads:
            answers = list(threads.map(ask, requests))
        for answer, alone in zip(answers, expected, strict=True):
            assert answer.token_ids == alone.token_ids
            np.testing.assert_allclose(answer.log_probs, alone.log_probs, rtol=0, atol=tolerance)
        return server.client.status()["preemptions"] and answers

    answers = wait_for(answers_if_preempted)  # On a GPU, the first requests may end before the last arrive.
    wait_for(lambda: server.metrics().get("draftline_preemptions_total"), 20)
    wait_for(lambda: server.client.status()["used_blocks"] == 0)
    return answers


@pytest.fixture(scope="module")
def requests(target, photo):
    embeddings = np.random.default_rng(0).normal(size=(9, target.text.config.hidden_size)).astype(np.float32) / 4
    kinds = [
        {"input_ids": random_ids(9, 1)},
        {"messages": user_message(None, "What is this?"), "images": [photo]},
        {"input_ids": random_ids(9, 2), "temperature": 2.0, "top_p": 0.9, "seed": 3},
        {"input_embeds": embeddings},
        {"input_ids": random_ids(9, 3), "repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"input_ids": random_ids(9, 4), "regex": "[a-z ]{4000}"},
    ]
    return [kind | {"max_tokens": 200, "ignore_eos": True} for kind in kinds]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def expected(target, requests, device):
    with Server(target.folder, colocate=True, target_device=device, **SMALL_BATCHES) as server:
        return plain_and_alone(server, requests)


@pytest.mark.parametrize(
    ("drafter", "placement"),
    [*((name, "split") for name in ("model", "ngram", "eagle", "vanilla", "tree")), ("eagle", "colocated")],
)
def test_every_kind_of_request(target, requests, expected, tmp_path, device, drafter, placement):
    config, draft = target.text.config, {"model": target.draft_folder, "ngram": "ngram"}.get(drafter)
    draft = draft or TinyHead("draftline", target.text, 3 if drafter == "vanilla" else 1).save(target.folder, tmp_path)
    layers = config.num_hidden_layers + {"model": config.num_hidden_layers, "ngram": 0, "vanilla": 3}.get(drafter, 1)
    token_bytes = 2 * layers * config.num_key_value_heads * config.head_dim * (4 if device == "cpu" else 2)
    settings = SMALL_BATCHES | {"engine__kv_cache_gib": 720 * token_bytes / 2**30, "target_device": device}
    settings |= {"speculation__tree": TREE} if drafter == "tree" else {}

    with Server(target.folder, draft, colocate=PLACEMENTS[placement], **settings) as server:
        check_crowd(server, requests, expected, tolerance=1e-4 if device == "cpu" else 0)


@pytest.mark.gpu
@pytest.mark.real_weights
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_default_model_on_photos(shared, placement):
    """The pool holds three or four of the prompts, but not their answers."""
    photos = sorted((shared / "data" / "eval" / "images").glob("coco-*.jpg"))[:12]
    assert len(photos) == 12
    chat = user_message(None, "Describe this photo in detail.")
    requests = [{"messages": chat, "images": [photo], "max_tokens": 500, "ignore_eos": True} for photo in photos]
    settings = {"target_device": "cuda", "engine__kv_cache_gib": 0.16, "engine__max_batch_size": 16}

    with Server(SMOLVLM, "auto", colocate=PLACEMENTS[placement], threads=None, **settings) as server:
        answers = check_crowd(server, requests, plain_and_alone(server, requests), tolerance=0)
        print(f"{server.client.status()['preemptions']} preemptions; {answers[0].text[:200]}")

    assert sum(answer.accepted_draft_tokens for answer in answers) > 100 * len(photos)
    assert len({answer.text for answer in answers}) == len(photos)
