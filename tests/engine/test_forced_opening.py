"""Tokens that a guide forces at an answer's start are prefilled with the prompt, and change no answer."""

import pytest

from draftline.engine.request import Guide, Returns, Sampling
from tests.support.engine import random_ids, run

OPENING = "the quick brown fox jumps over the lazy dog, and then "
GUIDE = Guide("regex", OPENING + "[a-z]{12}")


def both_ways(engine, prompt, max_tokens, **options):
    """A request for log-probabilities decodes every token."""
    quick = run(engine, prompt, max_tokens, **options)
    stepwise = run(engine, prompt, max_tokens, returns=Returns(log_probs=True), **options)
    assert (quick.ids, quick.finish_reason) == (stepwise.ids, stepwise.finish_reason)
    return quick, stepwise


@pytest.mark.parametrize("drafter", ["none", "eagle"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(3.0, seed=1)], ids=["greedy", "sampled"])
def test_the_opening_comes_with_the_first_chosen_token(engines, drafter, sampling):
    engine = engines(drafter)
    quick, stepwise = both_ways(engine, random_ids(9), 90, guide=GUIDE, sampling=sampling)

    assert quick.finish_reason == "stop"
    assert engine.tokenizer.decode(quick.updates[0].token_ids).startswith(OPENING.strip())
    assert quick.usage.rounds <= 13 < len(stepwise.ids)


def test_an_answer_may_end_within_the_opening_or_be_nothing_else(engines):
    engine, prompt = engines("none"), random_ids(9)
    whole = run(engine, prompt, 90, guide=GUIDE).ids

    assert both_ways(engine, prompt, 1, guide=GUIDE)[0].ids == whole[:1]
    assert both_ways(engine, prompt, 4, guide=GUIDE)[0].ids == whole[:4]
    assert both_ways(engine, prompt, 90, guide=GUIDE, stop_ids=(tuple(whole[3:5]),))[0].ids == whole[:5]
    constant, _ = both_ways(engine, prompt, 90, guide=Guide("regex", OPENING))
    assert (engine.tokenizer.decode(constant.ids), constant.finish_reason) == (OPENING, "stop")


def test_only_the_prompt_counts_as_cached(engines):
    engine, prompt = engines("none"), random_ids(30, seed=71)
    assert [run(engine, prompt, 90, guide=GUIDE).usage.reused_blocks for _ in range(2)] == [0, 1]
