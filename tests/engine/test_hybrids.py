"""Qwen3.5's recurrent state under drafts, chunks, the prefix cache and preemption."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftline.engine.kv_cache.snapshots import ANSWER_STEP
from draftline.engine.request import ClientDrafts, Guide, Returns, Sampling
from draftline.engine.scheduling import scheduler
from draftline.errors import SetupError
from draftline.kernels.records import PAGE, Layout, Rows, Runs
from draftline.models.cache import KVCache
from draftline.models.decoder import NativeDecoder
from draftline.models.language import LanguageCheckpoint
from tests.engine.conftest import TREE
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together, start_engine
from tests.support.expert_layouts import as_in_memory, by_expert
from tests.support.predictions import SUFFIX, longest_round, predicted
from tests.support.recorded_drafts import Recorded
from tests.support.tiny_hybrids import HybridMtp, write_hybrid
from tests.support.tiny_models import oracle_ids, save_tiny_model

# So hot that the noise decides about half the time, which makes a random head's drafts pass as often.
HOT = {"sampling": Sampling(4.0, seed=5), "returns": Returns(generation_logits=True)}


ints = partial(torch.tensor, dtype=torch.int32)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model = write_hybrid(folder, has_experts=True)
    HybridMtp(model).save(folder)
    return SimpleNamespace(model=model, folder=folder)


def start(hybrid, device, draft="auto", **settings):
    """Its states and caches start as NaN."""
    usual = {"dtype": "float32" if device == "cpu" else "bfloat16", "engine__max_batch_tokens": 128}
    usual |= {"engine__max_batch_size": 4, "speculation__max_draft_tokens": 5, "speculation__num_draft_tokens": 3}
    engine = start_engine(hybrid.folder, draft, target_device=device, **usual | settings)
    for tensor in (engine.parts.target.cache.entries, *engine.parts.target.states):
        tensor.fill_(torch.nan)
    return as_on_a_gpu(engine) if device == "cpu" else engine


@pytest.fixture(scope="module")
def engine(hybrid, device):
    with start(hybrid, device) as engine:
        yield engine
        assert engine.stats().used_blocks == engine.parts.loop.scheduler.cache._snapshots.held == 0


@pytest.fixture(scope="module")
def alone(hybrid, device):
    """Plain decoding of one request at a time, with nothing cached."""
    with start(hybrid, device, "none", engine__prefix_cache=False, engine__max_batch_tokens=1024) as engine:
        yield lambda prompt, count, **options: run(engine, prompt, count, **HOT | options)


def assert_same(answer, expected, device):
    assert answer.ids == expected.ids
    np.testing.assert_allclose(answer.logits, expected.logits, rtol=0, atol=1e-3 if device == "cpu" else 0)


@pytest.mark.parametrize("has_experts", [False, True])
def test_ids_and_logits_equal_transformers(tmp_path, device, has_experts):
    model, prompt = write_hybrid(tmp_path, has_experts, tie_word_embeddings=not has_experts), random_ids(45)
    expected = oracle_ids(model, prompt, 24)
    settings = {
        "target_device": device,
        "dtype": "float32",
        "engine__max_batch_tokens": 22,
        "engine__cuda_graphs": False,
    }
    with start_engine(tmp_path, "ngram", **settings) as engine:
        state, text = engine.parts.state, torch.tensor(prompt + expected + [0] * 8)

        def often_wrong(spec):
            slot, count = int(state.batch[0]), spec.proposals or 0
            if slot != state.padding_slot:
                places = int(state.history.lengths[slot]) + torch.arange(count)
                state.tokens[slot, places] = ((text[places] + (places % 4 == 0)) % 300).to(state.tokens)

        engine.parts.drafter.propose = often_wrong
        answers = [run(engine, prompt, 24, num_draft_tokens=k, returns=HOT["returns"]) for k in (0, 2, 5)]
    logits = model(torch.tensor([prompt + expected[:-1]])).logits[0, len(prompt) - 1 :]
    for answer in answers:
        assert answer.ids == expected
        np.testing.assert_allclose(answer.logits, logits, atol=1e-3)
    assert all(0 < answer.usage.accepted_draft_tokens < answer.usage.draft_tokens for answer in answers[1:])


@pytest.mark.parametrize(("has_experts", "layout"), [(False, as_in_memory), (True, as_in_memory), (True, by_expert)])
def test_its_own_mtp_layer_drafts_as_transformers_layer_does(tmp_path, has_experts, layout):
    head = HybridMtp(write_hybrid(tmp_path / "target", has_experts, initializer_range=0.3), layout)
    Recorded(head, tmp_path, "cpu", 21, tokens=40, engine__max_batch_tokens=8).check_chains()


def test_train_head_gets_transformers_features_of_packed_sequences(hybrid):
    cpu, texts = torch.device("cpu"), [random_ids(20, 1), random_ids(7, 2)]
    decoder = NativeDecoder(LanguageCheckpoint(str(hybrid.folder)), 300, cpu, torch.float32)
    ids, places = ints(texts[0] + texts[1]), ints([*range(20), *range(7)])
    rows = Rows(ints([0] * 20 + [1] * 7), places, places, ids)
    layout = Layout(rows, Runs([20, 7], cpu), decoder.make_rope(20).table, ints([[1, 2], [3, 0]]))

    final = decoder.forward(decoder.table[ids], layout, KVCache(decoder.cache_shape, 4, cpu))[-1]

    expected = [hybrid.model.model(torch.tensor([text])).last_hidden_state[0] for text in texts]
    torch.testing.assert_close(final, torch.cat(expected), rtol=0, atol=1e-3)


def test_the_check_at_start_passes(engine, device):
    assert engine.parts.exactness.holds is (None if device == "cpu" else True)


def test_drafts_and_neighbours_leave_no_trace(engine, alone, device):
    prompts = [random_ids(length, length) for length in (1, 2, 5, 40, 131, 17)]
    guided = {"guide": Guide("regex", "[a-f]{200}")}
    options = [{"num_draft_tokens": k} for k in (5, 3, 0, 3, 5)] + [guided]
    answers = run_together(engine, [request(p, 24, **HOT | more) for p, more in zip(prompts, options, strict=True)])

    for prompt, more, answer in zip(prompts, options, answers, strict=True):
        assert_same(answer, alone(prompt, 24, **more), device)
    assert 0 < answers[3].usage.accepted_draft_tokens < answers[3].usage.draft_tokens


@pytest.mark.parametrize("length", [1, 41])
def test_a_clients_drafts(engine, alone, device, length):
    plain = alone(prompt := random_ids(length, 9), 5)
    for _ in range(2):
        assert_same(run(engine, prompt, client_drafts=ClientDrafts(tuple(plain.ids[:4])), **HOT), plain, device)


def test_a_second_turn_rereads_little(engine, alone, device):
    first = run(engine, prompt := random_ids(150, 20), 2 * ANSWER_STEP, **HOT)
    with_answer, without = prompt + first.ids + random_ids(9), prompt[:-3] + random_ids(30, 21)

    for turn, cached in ((with_answer, 2 * ANSWER_STEP), (without, 128), (with_answer, 656)):
        answer = run(engine, turn, 6, **HOT)
        assert answer.usage.reused_blocks * PAGE == cached
        assert_same(answer, alone(turn, 6), device)


def test_a_shared_opening_is_kept_once_it_has_come_twice(engine, alone, device):
    prompts = [random_ids(300, 30) + random_ids(length, length) for length in (60, 280, 20)]
    answers = [run(engine, prompt, 4, **HOT) for prompt in [*prompts, prompts[1]]]

    assert [answer.usage.reused_blocks * PAGE for answer in answers] == [0, 0, 288, 560]
    for number in (1, 2):
        assert_same(answers[number], alone(prompts[number], 4), device)
    assert_same(answers[3], answers[1], device)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preemption_changes_nothing(hybrid, alone, device, monkeypatch, prefix_cache):
    prompts = [random_ids(30 + seed, seed) for seed in range(4)]
    monkeypatch.setattr(scheduler, "_HORIZON", 0)
    with start(hybrid, device, engine__prefix_cache=prefix_cache) as engine:
        pool = engine.parts.loop.scheduler.cache.pool
        pool.take(pool.size - 16)
        answers = run_together(engine, [request(prompt, 48, **HOT) for prompt in prompts])
        assert engine.stats().preemptions
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, alone(prompt, 48), device)


def test_a_hybrid_gets_chains_of_one_length(hybrid):
    with start(hybrid, "cpu", speculation__tree_draft_tokens=31, speculation__share_drafts=True) as engine:
        assert engine.parts.choice.kind == "eagle" and not engine.parts.state.config.shaped_rounds


def test_what_a_hybrid_cannot_do_is_refused_by_name(hybrid, tmp_path):
    save_tiny_model(tmp_path)
    write_hybrid(tmp_path / "draft")
    with pytest.raises(SetupError, match="tree is not built for a hybrid"):
        start(hybrid, "cpu", speculation__tree=TREE)
    with pytest.raises(SetupError, match="hybrid model, which cannot be a draft model"):
        start_engine(tmp_path, tmp_path / "draft")
    with pytest.raises(SetupError, match="snapshot_gib is too small"):
        start(hybrid, "cpu", engine__snapshot_gib=1e-6)


def test_suffix_drafts_keep_to_the_length_of_the_ring(hybrid, device):
    with start(hybrid, device, speculation__num_draft_tokens=None, **SUFFIX) as engine:
        engine.parts.loop.planner.policy.choose = lambda *_: 5
        (plain,), (answer,) = predicted(engine, [request(random_ids(30), 120, **HOT)])
    assert_same(answer, plain, device)
    assert longest_round([answer]) == 6 and answer.usage.rounds < 30
