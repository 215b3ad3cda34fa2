"""Makes a random model repeat a text: its own answer is given to it as the prediction."""

from dataclasses import replace

from tests.support.engine import run_together

SUFFIX = {"speculation__suffix_draft_tokens": 31}


def edited(ids):
    """With a token changed, five left out and three put in."""
    return (*ids[:50], 1, *ids[51:100], *ids[105:150], 2, 3, 4, *ids[150:])


def predicted(engine, requests):
    """Holds the answers against plain decoding's, which are also their predictions, but for some edits."""
    plain = run_together(engine, [replace(each, num_draft_tokens=0) for each in requests])
    hinted = [replace(each, prediction=edited(answer.ids)) for each, answer in zip(requests, plain, strict=True)]
    answers = run_together(engine, hinted)
    assert [answer.ids for answer in answers] == [answer.ids for answer in plain]
    return plain, answers


def longest_round(answers):
    return max(len(update.token_ids) for answer in answers for update in answer.updates)
