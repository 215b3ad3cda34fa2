"""Adapters in the loop: with drafts, preemption, the prefix cache, a full pool and changing files."""

import queue
import shutil
from types import SimpleNamespace

import pytest

from draftline.engine.request import ClientDrafts, Sampling
from draftline.engine.scheduling.adapter_pool import AdapterPool
from draftline.errors import InvalidRequest
from draftline.models.adapters.adapter import AdapterReader
from tests.engine.conftest import start_tiny
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together, start_engine
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_hybrids import write_hybrid
from tests.support.tiny_models import oracle_ids

PROMPT, LENGTH = random_ids(40), 24


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """They are mild, so that the base's draft model is still right at times."""
    folder = tmp_path_factory.mktemp("adapters")
    oracles = {name: save_adapter(tiny.model, folder / name, seed, lora_alpha=1) for seed, name in enumerate("abc")}
    expected = {name: oracle_ids(model, PROMPT, LENGTH) for name, model in (oracles | {"": tiny.model}).items()}
    assert len(set(map(tuple, expected.values()))) == 4
    return SimpleNamespace(folder=folder, oracles=oracles, expected=expected)


def start(tiny, folder, drafter="none", **settings):
    return start_tiny(tiny, "cpu", drafter, lora__adapter_dir=str(folder), **settings)


@pytest.mark.parametrize("drafter", ["blurred", "vanilla", "tree"])
def test_drafts_preemption_and_waiting_for_room_change_nothing(tiny, adapters, drafter):
    names = ["a", "", "b", "c", "a", "c", "b"]
    settings = {"lora__max_adapters": 2, "engine__kv_cache_gib": 1}
    with as_on_a_gpu(start(tiny, adapters.folder, drafter, **settings)) as engine:
        scheduler, later = engine.parts.loop.scheduler, queue.SimpleQueue()
        answers = run_together(engine, [request(PROMPT, LENGTH, lora=name, num_draft_tokens=3) for name in names])
        assert [answer.ids for answer in answers] == [adapters.expected[name] for name in names]
        assert drafter != "blurred" or all(answer.usage.accepted_draft_tokens for answer in answers)

        tokens = []

        def interrupt(update):
            """An urgent request for a third adapter must displace one of the two that run."""
            if not tokens:
                engine.submit(request(PROMPT, 4, lora="c", priority=-1), lambda _: None)
            tokens.extend(update.token_ids)
            later.put(update.finish_reason)

        engine.submit(request(PROMPT, 400, lora="a"), lambda _: None)
        engine.submit(request(PROMPT, LENGTH, lora="b", priority=1, num_draft_tokens=3), interrupt)
        while not later.get(timeout=60):
            pass
        assert tokens == adapters.expected["b"]
        assert scheduler.preemptions == 1


def test_beams_samples_and_a_clients_drafts_take_the_adapter(tiny, adapters):
    expected = adapters.expected["a"]
    with start(tiny, adapters.folder) as engine:
        assert run(engine, PROMPT, client_drafts=ClientDrafts(tuple(expected[:5])), lora="a").ids == expected[:6]
        beams = oracle_ids(adapters.oracles["a"], PROMPT, 8, num_beams=3, length_penalty=0.0)
        assert run(engine, PROMPT, 8, beam_width=3, lora="a").ids == beams
        twins = request(PROMPT, LENGTH, lora="a", num_sequences=2, sampling=Sampling(1.0, top_k=1))
        assert [answer.ids for answer in run_together(engine, [twins])] == [expected] * 2


def test_prefixes_are_shared_by_content_and_a_running_request_keeps_its_version(tiny, adapters, tmp_path):
    def install(name, source):
        shutil.copytree(adapters.folder / source, tmp_path / name, dirs_exist_ok=True, copy_function=shutil.copyfile)

    def answer(name):
        found = run(engine, PROMPT, LENGTH, lora=name)
        return found.ids, found.usage.reused_blocks

    install("x", "a")
    install("copy", "a")
    with start(tiny, tmp_path, lora__max_adapters=2) as engine:
        assert answer("") == (adapters.expected[""], 0)
        assert answer("x") == (adapters.expected["a"], 0)
        assert answer("copy") == (adapters.expected["a"], 2)
        tokens, updates, newer = [], queue.SimpleQueue(), queue.SimpleQueue()

        def replace_at_first_token(update):
            if not tokens:
                install("x", "b")
                engine.submit(request(PROMPT, 1, lora="x"), newer.put)
            tokens.extend(update.token_ids)
            updates.put(update.finish_reason)

        engine.submit(request(PROMPT, LENGTH, lora="x"), replace_at_first_token)
        while not updates.get(timeout=60):
            pass
        assert tokens == adapters.expected["a"]
        assert newer.get(timeout=60).usage.reused_blocks == 0
        assert answer("x") == (adapters.expected["b"], 2)
        shutil.rmtree(tmp_path / "x")
        with pytest.raises(InvalidRequest, match=r"lora must be one of \['copy'\], got 'x'"):
            answer("x")


def test_a_hybrids_snapshots_are_the_adapters_own(tmp_path):
    model = write_hybrid(tmp_path / "base")
    oracles = {"": model, "a": save_adapter(model, tmp_path / "adapters/a")}
    with start_engine(tmp_path / "base", "ngram", lora__adapter_dir=str(tmp_path / "adapters")) as engine:
        answers = [(name, run(engine, PROMPT, 6, lora=name)) for name in ("", "a", "a", "")]
    assert [answer.usage.reused_blocks for _, answer in answers] == [0, 0, 2, 2]
    assert all(answer.ids == oracle_ids(oracles[name], PROMPT, 6) for name, answer in answers)


def test_an_adapter_is_read_once_while_the_host_has_room(tiny, adapters, monkeypatch):
    read, reads = AdapterReader.read, []
    monkeypatch.setattr(AdapterReader, "read", lambda *given: reads.append(given[1].name) or read(*given))
    with start(tiny, adapters.folder, lora__max_host_adapters=2) as engine:
        for name in "abacab":
            run(engine, [1], 1, lora=name)
    assert reads == list("abcb")


def test_the_pool_gives_up_the_adapter_that_has_been_idle_longest():
    pool, (a, b, c) = AdapterPool(2), (SimpleNamespace(digest=name) for name in (b"a", b"b", b"c"))
    assert [pool.acquire(each) for each in (a, b, a)] == [1, 2, 1]
    pool.release(a)
    assert (pool.fits(b), pool.fits(c)) == (True, False)
    pool.release(b)
    pool.release(a)
    assert [pool.acquire(each) for each in (c, a)] == [2, 1]


def test_only_rounds_with_an_adapter_run_its_kernels(tiny, adapters, monkeypatch):
    with start(tiny, adapters.folder) as engine:
        monkeypatch.setattr(engine.parts.state.kernels, "lora_addend", None)
        assert run(engine, PROMPT, LENGTH).ids == adapters.expected[""]
