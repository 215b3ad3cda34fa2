"""The split placement on a GPU, where three processes queue work for each other ahead of time."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from draftline.engine.request import Returns, Sampling
from draftline_client import RequestError
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, run, start_engine
from tests.support.server import Server
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import save_blurred_copy, save_tiny_model

pytestmark = pytest.mark.gpu

SETTINGS = {"target_device": "cuda", "dtype": "bfloat16", "engine__max_batch_size": 8, "engine__max_batch_tokens": 128}
PROMPTS = [random_ids(5 + 23 * seed, seed) for seed in range(12)]
LENGTHS = [0, 2, 5, None]
HOT, TOKENS = {"temperature": 4.0, "seed": 0}, 150


def ask(server, prompt, **options):
    return server.client.generate(input_ids=prompt, max_tokens=TOKENS, ignore_eos=True, **HOT, **options)


def colocated_answers(folder):
    with start_engine(folder, **SETTINGS) as engine:
        options = {"sampling": Sampling(HOT["temperature"]), "returns": Returns(generation_logits=True)}
        return [run(engine, prompt, TOKENS, **options) for prompt in PROMPTS]


@pytest.mark.parametrize(("modules", "tree"), [(1, None), (3, None), (1, TREE)], ids=["eagle", "vanilla", "tree"])
def test_split_with_a_head_gives_the_bits_of_plain_colocated_decoding(tmp_path, modules, tree):
    model = save_tiny_model(tmp_path / "target")
    head = TinyHead("draftline", model, modules).save(tmp_path / "target", tmp_path / "head")
    expected = colocated_answers(tmp_path / "target")
    settings = SETTINGS | ({"speculation__tree": tree} if tree else {})

    with Server(tmp_path / "target", head, **settings) as server, ThreadPoolExecutor(12) as threads:
        answers = list(threads.map(lambda ids, k: ask(server, ids, num_draft_tokens=k), PROMPTS, LENGTHS * 3))
        # Alone and left to the server, a request also gets dynamic trees.
        scored = [ask(server, PROMPTS[3], num_draft_tokens=k, return_generation_logits=True) for k in (3, None)]
        assert server.client.status()["exact"] is True

    assert [answer.token_ids for answer in answers] == [answer.ids for answer in expected]
    assert sum(answer.accepted_draft_tokens for answer in answers) > TOKENS
    assert all(np.array_equal(answer.generation_logits, expected[3].logits) for answer in scored)


def test_a_draft_model_serves_alone_beside_the_loop_and_its_death_hangs_nobody(tmp_path):
    # The context is long, so that the endless answers outlast the kill however late that comes.
    save_blurred_copy(save_tiny_model(tmp_path / "target", max_position_embeddings=4096), tmp_path / "draft")
    expected = {False: colocated_answers(tmp_path / "target"), True: colocated_answers(tmp_path / "draft")}
    calls = [(number, is_draft) for number in range(len(PROMPTS)) for is_draft in expected]

    with Server(tmp_path / "target", tmp_path / "draft", **SETTINGS) as server, ThreadPoolExecutor(12) as threads:
        answers = threads.map(lambda call: ask(server, PROMPTS[call[0]], use_draft_model=call[1]), calls)
        assert [answer.token_ids for answer in answers] == [expected[is_draft][n].ids for n, is_draft in calls]

        (drafter,) = (pid for pid, command in server.descendants().items() if "draft_model/1/model.py" in command)
        endless = {"ignore_eos": True, "num_draft_tokens": 8, "num_return_sequences": 32}
        stream = server.client.stream(input_ids=PROMPTS[0], **HOT, **endless)
        next(stream)
        os.kill(drafter, signal.SIGKILL)
        with pytest.raises(RequestError):
            stream.answer()
        server.wait_until_ready(starts=2).client.wait_until_ready()
        assert ask(server, PROMPTS[1]).token_ids == expected[False][1].ids
