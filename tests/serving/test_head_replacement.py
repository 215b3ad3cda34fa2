"""Ten heads in turn, under a real server's load."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import pytest

from draftline.engine.request import Sampling
from tests.support.engine import random_ids, run, start_engine
from tests.support.head_swaps import KEPT, POLL, TAKEN, put, save_other
from tests.support.server import Server, wait_for
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import save_tiny_model

PROMPTS, TOKENS = [random_ids(20 + 9 * seed, seed) for seed in range(4)], 60
TEMPERATURES, LENGTHS = [2.0, 0.0, 0.0, 2.0], [3, 3, None, None]


@pytest.mark.parametrize("colocate", [False, True], ids=["split", "colocated"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_ten_swaps_under_load_change_the_drafts_and_no_answer(tmp_path, device, colocate):
    target, served = tmp_path / "target", tmp_path / "served"
    TinyHead("draftline", save_tiny_model(target)).save(target, served)
    narrow = save_other(served, tmp_path / "other", lambda weights: {"token_ids": weights["token_ids"] % 50})
    heads = narrow, shutil.copytree(served, tmp_path / "first")
    settings = {"target_device": device, "engine__max_batch_size": 4, "engine__max_batch_tokens": 32}
    accepted = {}
    for head in heads:
        with start_engine(target, head, **settings) as engine:
            plain = [
                run(engine, prompt, TOKENS, sampling=Sampling(temperature), num_draft_tokens=0).ids
                for prompt, temperature in zip(PROMPTS, TEMPERATURES, strict=True)
            ]
            usage = run(engine, PROMPTS[0], TOKENS, sampling=Sampling(2.0), num_draft_tokens=3).usage
            accepted[head] = usage.accepted_draft_tokens
    assert accepted[narrow] < accepted[heads[1]]
    is_over = threading.Event()

    def ask(number):
        options = {"temperature": TEMPERATURES[number], "seed": 0, "num_draft_tokens": LENGTHS[number]}
        answer = server.client.generate(input_ids=PROMPTS[number], max_tokens=TOKENS, ignore_eos=True, **options)
        assert answer.token_ids == plain[number]
        return answer

    def keep_asking(number):
        while ask(number) and not is_over.is_set():
            pass

    with Server(target, served, colocate=colocate, **POLL, **settings) as server, ThreadPoolExecutor(3) as threads:
        load = [threads.submit(keep_asking, number) for number in (1, 2, 3)]
        try:
            for swaps, head in enumerate(islice(cycle(heads), 10), start=1):
                put(head, served, in_place=swaps % 3 == 1)
                wait_for(lambda: server.log.count(TAKEN) >= swaps)  # noqa: B023
                assert ask(0).accepted_draft_tokens == accepted[head]
            (served / "model.safetensors").write_bytes(b"half")
            wait_for(lambda: f"{KEPT}, and not the new one in {served}: cannot read weights" in server.log)
            assert ask(0).accepted_draft_tokens == accepted[heads[1]]
        finally:
            is_over.set()
        for client in load:
            client.result()
        assert "restarting" not in server.log
