import numpy as np
import pytest
import torch

from draftline.engine.request import Sampling
from draftline.prompts.prompt import Prompt
from tests.support.engine import random_ids, request, run, run_together, start_engine
from tests.support.tiny_models import oracle_ids

LENGTHS = [0, 1, 2, 5, 8, None]


def test_greedy_ids_equal_transformers_for_every_draft_length(engine, tiny):
    for prompt in ([7], random_ids(3), random_ids(61)):
        expected = oracle_ids(tiny.model, prompt, 24)
        for length in LENGTHS:
            assert run(engine, prompt, 24, num_draft_tokens=length).ids == expected, length


def test_a_crowd_of_mixed_requests_changes_no_answer(engine, tiny):
    prompts = [random_ids(size, size) for size in (2, 17, 33, 70, 5, 48)] + [random_ids(20)] * 4
    requests = [request(ids, 10 + place, num_draft_tokens=LENGTHS[place % 6]) for place, ids in enumerate(prompts)]
    for asked, answer in zip(requests, run_together(engine, requests), strict=True):
        assert answer.ids == oracle_ids(tiny.model, asked.prompt.ids.tolist(), asked.max_tokens)


@pytest.mark.parametrize("sampling", [Sampling(1.0, seed=11), Sampling(0.8, 20, 0.9, 11), Sampling(1e6, seed=4)])
def test_a_seeded_sample_does_not_depend_on_drafts(engine, engines, sampling):
    prompt = random_ids(9)
    expected = run(engines("none"), prompt, 40, sampling=sampling).ids
    answers = run_together(engine, [request(prompt, 40, sampling=sampling, num_draft_tokens=k) for k in LENGTHS])
    assert [answer.ids for answer in answers] == [expected] * len(LENGTHS)
    assert run(engine, prompt, 40, sampling=Sampling(sampling.temperature, seed=12)).ids != expected


@pytest.mark.parametrize("drafter", ["eagle", "vanilla", "tree", "block"])
def test_heads_share_the_targets_noise(engines, drafter):
    """At this temperature the noise alone decides, so only the head's smaller vocabulary can make it wrong."""
    answer = run(engines(drafter), random_ids(9), 200, sampling=Sampling(1e6), num_draft_tokens=3)
    assert answer.usage.accepted_draft_tokens > 0.3 * len(answer.ids)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, 30, 0.9, 3)])
@pytest.mark.parametrize("as_rows", [False, True])
def test_a_target_drafting_for_itself_is_always_right(engines, sampling, as_rows):
    ids = np.array(random_ids(50), dtype=np.int32)
    prompt = Prompt(np.full_like(ids, -1), torch.randn(50, 64)) if as_rows else Prompt(ids)
    usage = run(engines("twin"), prompt, 31, num_draft_tokens=5, sampling=sampling).usage
    assert (usage.rounds, usage.draft_tokens, usage.accepted_draft_tokens) == (5, 25, 25)


def test_an_imperfect_draft_model_is_sometimes_wrong(engines):
    usage = run(engines("blurred"), random_ids(20), 100, num_draft_tokens=4).usage
    assert 0.1 * usage.draft_tokens < usage.accepted_draft_tokens < 0.9 * usage.draft_tokens


def test_a_draft_model_passes_over_rows_it_cannot_read(engines):
    """Its drafts after a prompt with holes are those after the bare ids."""
    engine, ids = engines("blurred"), random_ids(30, seed=5)
    holed = np.array([-1] * 3 + ids[:10] + [-1] * 25 + ids[10:], dtype=np.int32)
    drafts = []
    for prompt in (Prompt(np.array(ids, dtype=np.int32)), Prompt(holed, torch.randn(len(holed), 64))):
        run(engine, prompt, 1, num_draft_tokens=6, logit_bias={9: 1e4})
        state = engine.parts.state
        drafts.append(state.tokens[int(state.batch[0]), len(prompt) : len(prompt) + 7].tolist())
    assert drafts[0] == drafts[1]
    assert min(drafts[0]) >= 0


def test_lookup_continues_a_repeating_text(engines):
    usage = run(engines("ngram"), [4, 9, 9, 9], 25, num_draft_tokens=5, logit_bias={9: 1e4}).usage
    assert (usage.rounds, usage.accepted_draft_tokens) == (4, 20)


def test_samples_follow_the_targets_distribution(engines, tiny):
    prompt, sampling, count = random_ids(6), {"temperature": 1.5, "top_k": 4, "top_p": 0.9}, 640

    def probabilities(ids):
        scores = tiny.model(torch.tensor([ids])).logits[0, -1] / 1.5
        best, tokens = scores.topk(4)
        kept = best.softmax(0).cumsum(0) - best.softmax(0) < 0.9
        return dict(zip(tokens[kept].tolist(), best[kept].softmax(0).tolist(), strict=True))

    expected = {
        (first, second): p * q
        for first, p in probabilities(prompt).items()
        for second, q in probabilities([*prompt, first]).items()
    }
    requests = [
        request(prompt, 2, sampling=Sampling(**sampling, seed=seed), num_sequences=32, num_draft_tokens=1)
        for seed in range(count // 32)
    ]
    drawn = [tuple(answer.ids) for answer in run_together(engines("blurred"), requests)]
    assert set(drawn) <= set(expected)
    chi_square = sum((drawn.count(pair) - count * p) ** 2 / (count * p) for pair, p in expected.items())
    assert 8 <= len(expected) <= 16
    assert chi_square < 37.7  # The 0.1% point for 15 degrees of freedom.


def test_an_end_token_inside_an_accepted_block_stops_there(engines):
    plain = run(engines("none"), random_ids(8)).ids
    answer = run(engines("twin"), random_ids(8), num_draft_tokens=6, end_ids=(plain[2],))
    assert (answer.ids, answer.finish_reason) == (plain[:2], "stop")


@pytest.mark.parametrize("max_tokens", [3, 4])
def test_the_length_cap_hides_no_stop(engines, max_tokens):
    plain = run(engines("none"), random_ids(8)).ids
    answer = run(engines("twin"), random_ids(8), max_tokens, num_draft_tokens=7, stop_ids=(tuple(plain[1:3]),))
    assert (answer.ids, answer.finish_reason) == (plain[:3], "stop")


def test_an_accepted_block_never_overruns_max_tokens(engines):
    plain = run(engines("none"), random_ids(8)).ids
    answers = run_together(engines("twin"), [request(random_ids(8), cap, num_draft_tokens=5) for cap in range(1, 14)])
    assert [(a.ids, a.finish_reason) for a in answers] == [(plain[:cap], "length") for cap in range(1, 14)]
    assert [a.usage.accepted_draft_tokens for a in answers] == [0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10, 10]
    assert all(a.usage.draft_tokens == a.usage.accepted_draft_tokens for a in answers)


@pytest.mark.parametrize("max_tokens", [3, 50, None])
def test_drafts_may_run_past_the_context(engine, tiny, max_tokens):
    prompt = random_ids(engine.max_context - 3)
    assert run(engine, prompt, max_tokens, num_draft_tokens=8).ids == oracle_ids(tiny.model, prompt, 3)


@pytest.mark.gpu
def test_a_drafter_may_sit_on_another_device(tiny):
    for draft in (tiny.folder, tiny.root / "vanilla"):
        with start_engine(tiny.folder, draft, target_device="cuda", draft_device="cpu", dtype="float32") as engine:
            answer = run(engine, random_ids(40), 25, num_draft_tokens=3)
        assert answer.ids == oracle_ids(tiny.model, random_ids(40), 25)
        assert answer.usage.draft_tokens > 0
        assert draft != tiny.folder or answer.usage.rounds == 6
