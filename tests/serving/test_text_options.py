"""Special tokens, stop words, prompt scores and the queries, through a whole server."""

import asyncio

import numpy as np
import pytest
import torch

from draftline_client import AsyncClient, Client, InvalidRequestError
from tests.support.tiny_vision import user_message

SPECIAL = "<|im_start|>"


@pytest.fixture
def special(target):
    return target.tokenizer.convert_tokens_to_ids(SPECIAL)


def test_a_special_token_matches_as_a_stop_word(client, special):
    options = {"stop_words": [SPECIAL], "include_stop_str_in_output": True}
    answer = client.generate("Go", max_tokens=9, logit_bias={special: 100}, **options)
    assert (answer.token_ids, answer.finish_reason, answer.stop_reason) == ([special], "stop", SPECIAL)


@pytest.mark.parametrize("skips", [True, False])
def test_a_special_token_has_its_text(client, special, skips):
    options = {"return_token_bytes": True, "num_top_log_probs": 2, "skip_special_tokens": skips}
    answer = client.generate("Go", max_tokens=2, logit_bias={special: 100}, **options)
    assert (answer.text, answer.token_bytes) == ("" if skips else SPECIAL * 2, [SPECIAL.encode()] * 2)


def test_the_pieces_of_a_split_character_keep_their_own_bytes(client):
    answer = client.generate("龘靐", regex="龘靐", num_top_log_probs=5, return_token_bytes=True)
    assert (answer.text, answer.token_bytes) == ("龘靐", [bytes([byte]) for byte in "龘靐".encode()])
    assert [len(set(top)) for top in answer.top_token_bytes] == [5] * 6


@pytest.mark.parametrize("drafts", [0, 5])
def test_a_stop_word_waits_for_min_tokens(client, target, drafts):
    (space,) = target.tokenizer.encode(" ")
    options = {"stop_words": [" "], "logit_bias": {space: 100}, "num_draft_tokens": drafts, "max_tokens": 40}
    answer = client.generate("Go", min_tokens=12, **options)
    assert (answer.token_ids, answer.finish_reason) == ([space] * 12, "stop")


@pytest.mark.parametrize(
    ("word", "text", "reason"), [("c d", "a b ", "c d"), ("c e", "a b c d e", None), ("e f", "a b c d e", None)]
)
def test_an_unwanted_stop_word_is_cut_and_a_false_start_is_not(client, word, text, reason):
    options = {"regex": "a b c d e", "stop_words": [word], "include_stop_str_in_output": False}
    for answer in (client.generate("Go", **options), client.stream("Go", **options).answer()):
        assert (answer.text, answer.stop_reason, answer.finish_reason) == (text, reason, "stop")


def test_a_stop_token_is_named_and_may_be_returned(client):
    free = client.generate("Go", max_tokens=5, ignore_eos=True).token_ids
    before, options = free[: free.index(free[-1])], {"stop_token_ids": free[-1:], "return_log_probs": True}
    plain, kept = (client.generate("Go", return_end_token=keeps, **options) for keeps in (False, True))
    assert (plain.token_ids, kept.token_ids) == (before, [*before, free[-1]])
    assert plain.stop_reason == kept.stop_reason == free[-1] and plain.text == kept.text
    assert len(kept.log_probs) == len(before) + 1


def test_min_p_turns_sampling_on(client):
    def ids(**options):
        return client.generate("Go", max_tokens=20, ignore_eos=True, seed=1, **options).token_ids

    assert ids(min_p=1.0) == ids() != ids(min_p=0.01)


def test_each_call_without_a_seed_draws_its_own(client):
    answers = [client.generate("Go", max_tokens=20, ignore_eos=True, temperature=1.5) for _ in range(3)]
    assert len({tuple(answer.token_ids) for answer in answers}) == 3


def test_a_choice_is_taken_literally(client):
    choices = ["a.b|c", "Łódź (\\d)"]
    assert {client.generate("Go", choice=choices, temperature=50, seed=n).text for n in range(12)} == set(choices)


def test_a_prediction_changes_no_token(client):
    predicted = client.generate("Go", max_tokens=8, prediction="The ferry leaves")
    assert predicted.token_ids == client.generate("Go", max_tokens=8).token_ids


@pytest.mark.parametrize("model", ["orchestrator", "ensemble"])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_scores_equal_transformers(server, target, model, max_tokens):
    ids = list(range(40, 80))
    warm = [server.client.generate(input_ids=ids, max_tokens=1, return_cached_tokens=True) for _ in range(2)]
    with Client(server.url, model=model) as client:
        answer = client.generate(input_ids=ids, max_tokens=max_tokens, prompt_logprobs=2, echo=True, ignore_eos=True)
    expected = target.text(torch.tensor([ids])).logits[0, :-1, : len(target.tokenizer)].log_softmax(dim=1)
    first, *rest = answer.prompt_scores

    assert warm[1].cached_tokens == 32 and len(answer.token_ids) == len(ids) + max_tokens
    assert (first.id, first.log_prob, first.top) == (40, None, [])
    assert [score.log_prob for score in rest] == pytest.approx(expected[range(39), ids[1:]].tolist(), abs=1e-3)
    assert [[other.id for other in score.top] for score in rest] == expected.topk(2).indices.tolist()
    assert b"".join(score.data for score in answer.prompt_scores).decode() == target.tokenizer.decode(ids)


def test_a_batch_pads_its_prompt_scores(server):
    inputs = {"input_ids": [[40, 41, 42], [40, 41, 0]], "input_lengths": [[3], [2]]}
    inputs |= {"max_tokens": [[0], [0]], "prompt_logprobs": [[1], [1]]}
    outputs = server.infer("orchestrator_unary", **{name: np.array(rows, np.int32) for name, rows in inputs.items()})
    assert outputs["prompt_score_ids"][:, :, 0].tolist() == [[40, 41, 42], [40, 41, -1]]
    assert (outputs["prompt_ranks"] > 0).tolist() == [[False, True, True], [False, True, False]]


def test_cached_tokens_are_counted_for_each_row_that_has_some(server):
    def cached(*first_ids):
        inputs = {"input_ids": [range(first, first + 20) for first in first_ids]}
        inputs |= {"max_tokens": [[1]] * len(first_ids), "num_return_sequences": [[2]] * len(first_ids)}
        arrays = {name: np.array(rows, np.int32) for name, rows in inputs.items()}
        asked = np.ones((len(first_ids), 1), bool)
        return server.infer("orchestrator_unary", **arrays, return_num_input_tokens=asked).get("num_cached_tokens")

    assert cached(101) is None
    assert cached(102, 101).tolist() == [[0], [16]]


def test_tokenize_gives_the_ids_that_are_read(client, target, photo):
    assert client.tokenize("Łódź <|im_end|>") == target.tokenizer.encode("Łódź <|im_end|>")
    assert client.tokenize("") == []
    prompt = {"messages": user_message(None, "Which colour?"), "images": [photo]}
    ids = client.tokenize(**prompt)
    assert ids == client.encode(**prompt)["input_ids"].tolist()
    assert len(ids) == client.generate(**prompt, max_tokens=1).prompt_tokens


@pytest.mark.parametrize("image_count", [0, 1])
def test_a_prompt_that_the_context_cannot_hold_is_still_counted(client, photo, image_count):
    context = client.model_info()["max_context"]
    prompt = {"messages": user_message(*[None] * image_count, "~" * context), "images": [photo] * image_count}
    count = len(client.tokenize(**prompt))
    with pytest.raises(InvalidRequestError, match=f"has {count} tokens, but the context holds {context}"):
        client.generate(**prompt)


def test_detokenize_undoes_tokenize(client):
    ids = client.tokenize("龘 ok<|im_end|>")
    assert (client.detokenize(ids), client.detokenize(ids, True)) == ("龘 ok<|im_end|>", "龘 ok")
    assert client.detokenize([]) == ""


def test_the_async_client_has_the_same_queries(server):
    async def ask():
        async with AsyncClient(server.url) as client:
            return await client.tokenize("Go"), await client.detokenize([40, 41]), await client.model_info()

    client = server.client
    assert asyncio.run(ask()) == (client.tokenize("Go"), client.detokenize([40, 41]), client.model_info())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.detokenize([10**6]), "input_ids must lie between"),
        (lambda client: client.tokenize(), "send exactly one of"),
        (lambda client: client.generate("Go", min_p=2), "min_p must lie between 0 and 1"),
        (lambda client: client.generate("Go", choice=[]), "one or more strings"),
        (lambda client: client.generate("Go", prediction="a" * 20_001), "prediction has 20001 bytes"),
        (lambda client: client.generate("Go", continue_final_message=True), "must come with messages"),
    ],
)
def test_a_bad_value_is_refused_by_name(client, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(client)
