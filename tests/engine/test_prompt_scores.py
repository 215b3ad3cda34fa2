"""The prompt's own log-probabilities, against transformers."""

import numpy as np
import pytest
import torch

from draftline.engine.request import Returns
from draftline.prompts.prompt import NO_ID, Prompt
from tests.support.engine import random_ids, request, run, run_together
from tests.support.tiny_models import oracle_ids

SCORED = Returns(prompt_log_probs=3)


def check(answer, model, ids):
    expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(dim=1)
    own = expected.gather(1, torch.tensor(ids[1:], dtype=torch.int64)[:, None])
    best, scores = expected.topk(3), answer.updates[0].prompt_scores
    assert scores.ids[:, 0].tolist() == ids and scores.ids[1:, 1:].tolist() == best.indices.tolist()
    assert np.isnan(scores.log_probs[0]).all()
    np.testing.assert_allclose(scores.log_probs[1:], torch.cat([own, best.values], dim=1), atol=2e-3)
    assert scores.ranks.tolist() == [0, *((expected > own).sum(dim=1) + 1).tolist()]
    assert all(update.prompt_scores is None for update in answer.updates[1:])


@pytest.mark.parametrize("drafter", ["blurred", "tree"])
@pytest.mark.parametrize("length", [1, 8, 49])
@pytest.mark.parametrize("max_tokens", [0, 1, 6])
def test_scores_equal_transformers_with_a_warm_prefix_cache(engines, tiny, drafter, length, max_tokens):
    ids = random_ids(length)
    plain = run(engines(drafter), ids, 6)
    answer = run(engines(drafter), ids, max_tokens, returns=SCORED)
    check(answer, tiny.model, ids)
    assert (answer.ids, answer.finish_reason) == (plain.ids[:max_tokens], "length")


def test_scored_prompts_share_rounds_with_others(engines, tiny):
    prompts = [random_ids(10 + 9 * seed, seed) for seed in range(5)]
    asked = [request(ids, 8, returns=SCORED if n % 2 else Returns()) for n, ids in enumerate(prompts)]
    answers = run_together(engines("blurred"), asked)
    assert [answer.ids for answer in answers] == [oracle_ids(tiny.model, ids, 8) for ids in prompts]
    for place in (1, 3):
        check(answers[place], tiny.model, prompts[place])


@pytest.mark.parametrize("options", [{"num_sequences": 2}, {"num_sequences": 2, "beam_width": 2}])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_every_sample_and_beam_has_them(engines, tiny, options, max_tokens):
    ids = random_ids(20)
    for answer in run_together(engines("ngram"), [request(ids, max_tokens, returns=SCORED, **options)]):
        check(answer, tiny.model, ids)
        assert len(answer.ids) == max_tokens


def test_a_greedy_tokens_score_equals_the_best_exactly(engines):
    """lm-eval tells a greedy continuation by this equality."""
    ids = random_ids(5)
    scores = run(engines("ngram"), ids + run(engines("ngram"), ids).ids, 0, returns=SCORED).updates[0].prompt_scores
    assert (scores.log_probs[5:, 0] == scores.log_probs[5:, 1]).all() and (scores.ranks[5:] == 1).all()


def test_a_row_without_an_id_has_no_score(engines, tiny):
    ids = np.array(random_ids(6), np.int32)
    rows, whole = tiny.model.get_input_embeddings().weight[ids], run(engines("ngram"), ids, 0, returns=SCORED)
    ids[2] = NO_ID
    scores = run(engines("ngram"), Prompt(ids, rows), 0, returns=SCORED).updates[0].prompt_scores
    assert np.isnan(scores.log_probs[2, 0]) and scores.ranks[2] == 0
    np.testing.assert_allclose(scores.log_probs[3:], whole.updates[0].prompt_scores.log_probs[3:], atol=1e-5)
