"""Suffix drafts: they are taken where an answer repeats its input, and never change it."""

import random
from array import array
from dataclasses import replace
from itertools import groupby
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from draftline.config import Settings
from draftline.drafters.choice import DrafterChoice
from draftline.drafters.suffix import SuffixDrafter
from draftline.engine.kv_cache import sizing
from draftline.engine.request import Guide, Penalties, Returns, Sampling
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan
from draftline.engine.scheduling.suffix_match import SuffixMatch
from draftline.engine.scheduling.suffix_planner import SuffixPlanner
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec
from tests.engine.conftest import start_tiny
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together, sequence_for, start_engine
from tests.support.predictions import SUFFIX, longest_round, predicted
from tests.support.shapes import TREES, always_shaped
from tests.support.tiny_gemmas import write_gemma
from tests.support.tiny_latents import write_latent

HOT, TOKENS = Sampling(4.0), 200
"""So hot that an answer repeats nothing by itself."""
TEXT = random.Random(0).sample(range(1, 70_000), 600)


def drafts_for(prompt, answer, unseen=0, prediction=()):
    """What the device writes over drafts of 7, when the host has not seen the answer's last tokens."""
    match, seen = SuffixMatch(request(prompt, prediction=tuple(prediction))), answer[: len(answer) - unseen]
    for end in range(3, len(seen) + 3, 3):
        if match.is_alive:
            match.follow(seen[:end])
        if not match.holds:
            match.search(seen[:end])
    config = BatchConfig(1, 16, 1500, 8, 8, 70_000, (), 0, 1, (), "float32", False, suffix_drafts=31)
    state, text = BatchState(config, torch.empty(config.nbytes, dtype=torch.uint8)).clear(), [*prompt, *answer]
    state.batch[0], state.history.lengths[0] = 0, len(text)
    state.tokens[0, : len(text) + 31] = torch.tensor(text + [7] * 31)
    match.offered = 31
    state.passages[0] = torch.tensor(match.passage())
    SuffixDrafter(state).propose(RoundSpec(1, proposals=31))
    return state.tokens[0, len(text) : len(text) + 31].tolist()


ROWS = [token for row in range(12) for token in (*TEXT[:20], 100 + row)]
CASES = {
    # Prompt, answer, tokens that the host has not seen, prediction; drafts.
    "the prompt": ((TEXT, TEXT[100:112]), TEXT[112:143]),
    "eight rounds ahead of the host": ((TEXT, TEXT[100:184], 72), TEXT[184:215]),
    "too short a match": ((TEXT, [5, *TEXT[100:107]]), [7] * 31),
    "a match that has ended": ((TEXT, [*TEXT[:40], 5], 1), [7] * 31),
    "after a change that the host has not seen": ((TEXT, [*TEXT[:60], 5, *TEXT[61:70]], 10), TEXT[70:101]),
    "four tokens after a long deletion": ((TEXT, TEXT[:59] + TEXT[400:404]), TEXT[404:435]),
    "a prediction's start": (([1], TEXT[:4], 4, TEXT), TEXT[4:35]),
    "a prediction after a preamble": (([1], TEXT[500:560] + TEXT[:9], 0, TEXT[:99]), TEXT[9:40]),
    "a prediction's end": (([1], TEXT[:30], 0, TEXT[:40]), TEXT[30:40] + [7] * 21),
    "a prediction over the prompt": ((TEXT, [5] * 3 + TEXT[:9], 0, TEXT[:20] + TEXT[99:]), TEXT[9:20] + TEXT[99:119]),
    "the longer of two": ((TEXT[:99] + TEXT[20:30] + TEXT[300:], TEXT[:30]), TEXT[30:61]),
    "a loop": (([1], TEXT[:3] * 9, 5), (TEXT[:3] * 11)[:31]),
    "rows that begin alike": (([1], ROWS[:103], 60, ROWS), ROWS[103:134]),
    "ids that the model lacks": (([1], TEXT[:9], 0, [*TEXT[:10], 70_000]), TEXT[9:10] + [7] * 30),
}


@pytest.mark.parametrize("case", CASES)
def test_the_drafts_continue_the_passage(case):
    given, expected = CASES[case]
    assert drafts_for(*given) == expected


def test_bytes_that_match_across_tokens_are_no_match():
    ending = array("i", b"\0" + array("i", range(1, 9)).tobytes()[:-1]).tolist()
    match = SuffixMatch(request([9, *range(1, 20)]))
    match.search(ending)
    assert not match.holds


def start(tiny, device, drafter, **settings):
    """A wide round's cost and the rounds in a launch are given, so that no result depends on timings."""
    engine = start_tiny(tiny, device, drafter, **SUFFIX | settings)
    engine.parts.loop.planner.policy.cost_ratio = lambda *_: 1.2
    engine.parts.loop._pacer.rounds = lambda _: 1
    return engine


@pytest.mark.parametrize("drafter", ["eagle", "blurred", "ngram", "block"])
def test_a_prediction_with_edits_gives_long_rounds(tiny, device, drafter, monkeypatch):
    """With the host as far behind as it gets, at any length that the server may choose."""
    monkeypatch.setattr(sizing, "most_rounds_per_launch", lambda *_: 4)
    with start(tiny, device, drafter, engine__max_batch_size=1) as engine:
        loop = as_on_a_gpu(engine).parts.loop
        loop._pacer.rounds = lambda _: 4
        for length in (0, 1, 5):
            loop.planner.policy.choose = lambda *_, length=length: length
            _, (answer,) = predicted(engine, [request(random_ids(30), TOKENS, sampling=HOT)])
            assert longest_round([answer]) > 9 and answer.usage.rounds < TOKENS / 5
        assert sum(engine.stats().accepted_by_position[8:]) > 0


def test_an_answer_that_repeats_itself_needs_no_prediction_and_no_setting(tiny, device):
    default = {"speculation__suffix_draft_tokens": Settings().speculation.suffix_draft_tokens}
    with start(tiny, device, "eagle", engine__max_batch_size=1, **default) as engine:
        answer = run(engine, random_ids(30), TOKENS, logit_bias={9: 1e4})
    assert answer.ids == [9] * TOKENS and longest_round([answer]) > 9


def test_an_answer_that_repeats_nothing_has_the_rounds_that_it_would_have_without(tiny, device):
    def specs_and_rounds(**settings):
        with start(tiny, device, "eagle", engine__cuda_graphs=False, **settings) as engine:
            runner, launches = engine.parts.loop.runner, []
            engine.parts.loop.planner.policy.choose = lambda *_: 3
            runner.launch = lambda plan, *rest, launch=runner.launch: (
                launches.append((plan.suffix, rest[0])) or launch(plan, *rest)
            )
            return run(engine, random_ids(30), 60, sampling=HOT).usage.rounds, set(launches)

    assert specs_and_rounds() == specs_and_rounds(speculation__suffix_draft_tokens=0)


@pytest.mark.parametrize(("drafter", "asked"), [("eagle", 3), ("vanilla", None), ("tree", None)])
def test_a_fixed_draft_length_stays_fixed(tiny, device, drafter, asked):
    with start(tiny, device, drafter, engine__max_batch_size=1) as engine:
        _, answers = predicted(engine, [request(random_ids(30), 60, sampling=HOT, num_draft_tokens=asked)])
    assert longest_round(answers) <= 4


@pytest.mark.parametrize("default", [None, 2])
def test_fixed_lengths_are_filled_with_suffix_drafts_and_never_exceeded(tiny, device, default):
    """Beside a request that leaves the length to the server, whose rounds are wide unless there is a default."""
    requests = [request(random_ids(30, n), TOKENS, sampling=HOT, num_draft_tokens=n or None) for n in (0, 1, 3)]
    with start(tiny, device, "ngram", speculation__num_draft_tokens=default) as engine:
        _, (free, one, three) = predicted(as_on_a_gpu(engine), requests)
    assert [longest_round([answer]) for answer in (free, one, three)] == [3 if default else 32, 2, 4]
    assert three.usage.rounds < TOKENS / 3 and three.usage.draft_tokens <= 3 * three.usage.rounds


def test_trees_and_suffix_drafts_take_turns(tiny, device):
    with start(tiny, device, "eagle", engine__max_batch_size=1, **TREES) as engine:
        asked = request(random_ids(30), TOKENS, sampling=HOT)
        (plain,), specs = run_together(engine, [replace(asked, num_draft_tokens=0)]), always_shaped(engine)
        (answer,) = run_together(as_on_a_gpu(engine), [replace(asked, prediction=tuple(plain.ids[40:130]))])
        assert answer.ids == plain.ids and engine.stats().used_blocks == 0
    kinds = [kind for kind, _ in groupby("tree" if s.tree else s.drafts for s in specs if s.drafts == 31)]
    assert kinds == ["tree", 31, "tree"]


@pytest.mark.parametrize(
    ("batch", "copying", "matched", "advantage", "is_drafted"),
    [(1, 1, 8, 1, True), (1, 1, 8, 1.5, False), (1, 1, 32, 1.5, True), (32, 1, 64, 1, False), (32, 16, 64, 1, True)],
    ids=["a phrase", "a phrase, where trees pay", "a passage", "one of a crowd", "half of a crowd"],
)
def test_suffix_drafts_are_made_only_where_they_promise_more(batch, copying, matched, advantage, is_drafted):
    config = BatchConfig(32, 16, 1500, 8, 8, 70_000, (), 0, 1, (), "float32", True, suffix_drafts=31)
    chains, sequences = RoundPlanner(config, DrafterChoice("eagle"), None), []
    for number in range(batch):
        sequences.append(sequence := sequence_for(TEXT, 500))
        sequence.draft_limit, sequence.is_adaptive, sequence.in_flight = 8, True, 3
        sequence.tokens += TEXT[:matched] if number < copying else [5]
    planner = SuffixPlanner(config, chains, Mock(), Mock(advantage=lambda _: advantage))
    for _ in range(200):
        planner.revise(plan := Plan([], [], sequences), RoundSpec(batch, drafts=5, proposals=5))
    assert sum(sequence.is_copying for sequence in sequences) == copying and bool(plan.suffix) == is_drafted


@pytest.mark.parametrize("family", ["latent", "gemma3", "gemma4_moe"])
def test_wide_rounds_of_other_attention_give_plain_logits(tmp_path, device, family):
    if family == "latent":
        write_latent(tmp_path, "deepseek_v3")
    else:
        sizes = {"head_dim": 128} if family == "gemma3" else {"head_dim": 256, "global_head_dim": 512}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 40}
        write_gemma(tmp_path, family, hidden_size=256, intermediate_size=512, **heads, **sizes)
    settings = {"target_device": device, "engine__max_batch_size": 2, "engine__max_batch_tokens": 32} | SUFFIX
    scored = {"sampling": Sampling(30.0), "returns": Returns(generation_logits=True)}
    with start_engine(tmp_path, "ngram", **settings) as engine:
        engine.parts.loop.planner.policy.cost_ratio = lambda *_: 1.2
        plain, answers = predicted(engine, [request(random_ids(9, n), 90, **scored) for n in range(2)])
    assert longest_round(answers) == 32
    for answer, expected in zip(answers, plain, strict=True):
        np.testing.assert_allclose(answer.logits, expected.logits, rtol=0, atol=1e-3 if device == "cpu" else 0)


CONTROLS = [
    {"penalties": Penalties(1.3, 0.5, 0.5), "returns": Returns(log_probs=True, top_log_probs=2)},
    {"guide": Guide("regex", "[a-m ]{900}")},
    {"bad_ids": tuple((token, token + 1) for token in range(200)), "stop_ids": ((1, 2, 3),)},
]


@pytest.mark.parametrize("is_padded", [False, True])
def test_controls_hold_in_wide_rounds(tiny, device, is_padded):
    requests = [request(random_ids(20, n), TOKENS - 9 * n, sampling=HOT, **own) for n, own in enumerate(CONTROLS)]
    with start(tiny, device, "eagle", engine__max_batch_size=4) as engine:
        plain, answers = predicted(as_on_a_gpu(engine) if is_padded else engine, requests)
    assert all(longest_round([answer]) > 9 for answer in answers)
    assert answers[0].log_probs == pytest.approx(plain[0].log_probs, abs=1e-3)


def test_a_batch_too_large_for_wide_rounds_gets_suffix_drafts_of_the_usual_length(tiny, device):
    requests = [request(random_ids(2, seed), 45, sampling=HOT) for seed in range(12)]
    with start(tiny, device, "eagle", engine__max_batch_size=12) as engine:
        engine.parts.loop.planner.policy.choose = lambda *_: 8
        _, answers = predicted(engine, requests)
    assert all(longest_round([answer]) >= 9 for answer in answers)


def test_answers_that_fill_the_context_survive_preemption(tiny, device):
    settings = {"engine__kv_cache_gib": 0.0004, "engine__max_context": 230, "engine__max_batch_size": 4}
    with start(tiny, device, "eagle", **settings) as engine:
        requests = [request(random_ids(10 + seed, seed), None, sampling=HOT) for seed in range(5)]
        plain, _ = predicted(as_on_a_gpu(engine), requests)
        before = engine.stats().preemptions
        requests = [replace(each, prediction=tuple(answer.ids)) for each, answer in zip(requests, plain, strict=True)]
        answers = run_together(engine, requests)
        assert engine.stats().preemptions > before and engine.stats().used_blocks == 0
    assert [answer.ids for answer in answers] == [answer.ids for answer in plain] and longest_round(answers) == 32


@pytest.mark.gpu
def test_wide_rounds_give_the_bits_of_plain_ones_with_the_graphs_of_the_start(tiny):
    scored = {"sampling": HOT, "returns": Returns(generation_logits=True)}
    with start(tiny, "cuda", "eagle", dtype="bfloat16") as engine:
        graphs = set(engine.parts.state.graphs.captured)
        for count in (1, 3, 8):
            plain, answers = predicted(engine, [request(random_ids(3, n), TOKENS, **scored) for n in range(count)])
            assert longest_round(answers) == 32
            assert all(np.array_equal(a.logits, b.logits) for a, b in zip(answers, plain, strict=True))
        assert set(engine.parts.state.graphs.captured) == graphs
