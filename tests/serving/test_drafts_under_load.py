"""Ten heads in turn, and suffix drafts, under a real server's load."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import pytest

from draftline.engine.request import Sampling
from tests.support.engine import random_ids, run, start_engine
from tests.support.head_swaps import KEPT, POLL, TAKEN, put, save_other
from tests.support.predictions import SUFFIX
from tests.support.server import Server, wait_for
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import save_tiny_model

PROMPT, TOKENS = random_ids(40), 80
HOT = {"temperature": 4.0, "seed": 0}


@pytest.mark.parametrize("colocate", [False, True], ids=["split", "colocated"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_swaps_and_predictions_change_the_drafts_and_no_answer(tmp_path, device, colocate):
    target, served = tmp_path / "target", tmp_path / "served"
    TinyHead("draftline", save_tiny_model(target)).save(target, served)
    narrow = save_other(served, tmp_path / "narrow", lambda weights: {"token_ids": weights["token_ids"] % 50})
    first, accepted = shutil.copytree(served, tmp_path / "first"), {}
    settings = {"target_device": device, "engine__max_batch_size": 4, "engine__max_batch_tokens": 32} | SUFFIX
    for head in (narrow, first):
        with start_engine(target, head, engine__cuda_graphs=False, **settings) as engine:
            usage = run(engine, PROMPT, TOKENS, sampling=Sampling(4.0), num_draft_tokens=3).usage
            accepted[head] = usage.accepted_draft_tokens
    assert accepted[narrow] < accepted[first]
    is_over = threading.Event()

    def ask(**options):
        return server.client.generate(input_ids=PROMPT, max_tokens=TOKENS, ignore_eos=True, **options)

    def keep_asking(options, plain):
        while not is_over.is_set():
            assert ask(prediction=plain.text, **options).token_ids == plain.token_ids

    with Server(target, served, colocate=colocate, **POLL, **settings) as server, ThreadPoolExecutor(3) as threads:
        # Random digits are a text that has its own ids when it is tokenized again.
        digits = HOT | {"logit_bias": dict.fromkeys(server.client.tokenize("0123456789"), 100)}
        kinds = [digits, HOT | {"regex": "[0-9]{900}"}, {"temperature": 0, "num_draft_tokens": 3}]
        plain = [ask(**options | {"num_draft_tokens": 0}) for options in kinds]
        for options, expected in zip(kinds[:2], plain, strict=False):
            answer = ask(prediction=expected.text, **options)
            assert answer.token_ids == expected.token_ids and answer.tokens_per_round > 5

        load, probed = [threads.submit(keep_asking, *pair) for pair in zip(kinds, plain, strict=True)], []
        try:
            for swaps, head in enumerate(islice(cycle([narrow, first]), 10), start=1):
                put(head, served, in_place=swaps % 3 == 1)
                wait_for(lambda: server.log.count(TAKEN) >= swaps)  # noqa: B023
                probed.append((head, ask(num_draft_tokens=3, **HOT)))
            (served / "model.safetensors").write_bytes(b"half")
            wait_for(lambda: f"{KEPT}, and not the new one in {served}: cannot read weights" in server.log)
            probed.append((first, ask(num_draft_tokens=3, **HOT)))
        finally:
            is_over.set()
        for client in load:
            client.result()
        ids = ask(num_draft_tokens=0, **HOT).token_ids
        assert "restarting" not in server.log
    assert [(a.token_ids, a.accepted_draft_tokens) for _, a in probed] == [(ids, accepted[head]) for head, _ in probed]
