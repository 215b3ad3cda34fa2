"""The client's controls reach the engine, and its results come back."""

import json
import re

import numpy as np
import pytest
import torch

from draftline_client import Client
from tests.support.tiny_models import oracle_ids
from tests.support.tiny_vision import picture, user_message

PROMPT = "The ferry leaves at"


@pytest.fixture
def expected(target):
    def continuation(count=12, **options):
        return oracle_ids(target.text, target.tokenizer.encode(PROMPT), count, **target.options | options)

    return continuation


def generate(client, max_tokens=12, **options):
    return client.generate(PROMPT, max_tokens=max_tokens, ignore_eos=True, **options)


@pytest.mark.parametrize("model", ["orchestrator", "ensemble", "tensorrt_llm_bls"])
def test_a_picture_and_a_question_give_transformers_answer(server, target, photo, model):
    chat = user_message(None, "What is this?", None)
    inputs = target.vision.inputs(chat, [picture(100, 70), picture(30, 50, seed=1)])
    output = target.vision.model.generate(**inputs, max_new_tokens=10, do_sample=False, **target.options)
    prompt_tokens = inputs["input_ids"].shape[1]
    with Client(server.url, model=model) as client:
        images = [photo, picture(30, 50, seed=1)]
        answer = client.generate(messages=chat, images=images, max_tokens=10, ignore_eos=True, echo=True)
    assert answer.token_ids == output[0, prompt_tokens:].tolist()
    assert answer.text == target.tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert (answer.prompt_tokens, answer.finish_reason) == (prompt_tokens, "length")


def test_counts_tell_how_speculation_went(client, expected):
    plain, drafted = (generate(client, 30, num_draft_tokens=k) for k in (0, 4))
    assert plain.token_ids == drafted.token_ids == expected(30)
    assert (plain.rounds, plain.draft_tokens, plain.tokens_per_round) == (29, 0, 1)
    assert 0 < drafted.accepted_draft_tokens <= drafted.draft_tokens
    assert drafted.rounds + drafted.accepted_draft_tokens >= 29 > drafted.rounds


def test_only_the_last_chunk_has_a_finish_reason(client, expected):
    chunks = list(client.stream(PROMPT, max_tokens=200, ignore_eos=True, num_draft_tokens=0))
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert len(chunks) > 1
    assert [id_ for chunk in chunks for id_ in chunk.token_ids][:12] == expected()


@pytest.mark.parametrize("drafts", [0, 4])
def test_characters_split_over_tokens_stream_whole(client, drafts):
    text = "龘靐 🧑‍🚀 ok"
    options = {"regex": text, "num_draft_tokens": drafts, "max_tokens": 60}
    chunks = [chunk.text for chunk in client.stream(PROMPT, **options)]
    assert "".join(chunks) == client.generate(PROMPT, **options).text == text


@pytest.mark.parametrize("drafts", [0, 4])
def test_a_stop_word_is_found_as_text_and_ends_the_work(client, drafts):
    before = client.status()["generated_tokens"]
    options = {"regex": "the END\\. [a-z]{1900}", "max_tokens": 1900, "num_draft_tokens": drafts}
    answer = client.generate(PROMPT, stop_words=["END"], return_log_probs=True, **options)
    assert (answer.text, answer.finish_reason) == ("the END", "stop")
    assert len(answer.log_probs) == len(answer.token_ids) <= 7
    assert client.status()["generated_tokens"] - before < 500


def test_ids_end_the_answer(client, expected):
    ids = expected()
    at = next(index for index in range(2, 12) if ids[index] not in ids[:index])
    ended = client.generate(PROMPT, end_id=ids[at], max_tokens=12)
    assert (ended.token_ids, ended.finish_reason) == (ids[:at], "stop")
    assert generate(client, stop_ids=[[1, 2, 3], ids[at - 1 : at + 1]]).token_ids == ids[: at + 1]
    assert len(client.generate(PROMPT, end_id=ids[at], min_tokens=12, max_tokens=12).token_ids) == 12


def test_a_temperature_alone_samples_with_a_new_seed(client, expected):
    first, second = (generate(client, temperature=2).token_ids for _ in range(2))
    assert first != second
    assert generate(client, temperature=0, top_p=0.5).token_ids == expected()


def test_penalties_follow_their_scope(client, target, expected):
    prompt = target.tokenizer.encode(PROMPT)
    prompt += oracle_ids(target.text, prompt, 60, **target.options)
    rows = target.text.get_input_embeddings().weight[prompt]
    options = {"repetition_penalty": 3.0, **target.options}
    with_prompt = oracle_ids(target.text, prompt, 20, **options)
    without = oracle_ids(target.text, embeds=rows, count=20, **options)
    assert with_prompt != without

    def ids(**inputs):
        return client.generate(max_tokens=20, ignore_eos=True, repetition_penalty=3, **inputs).token_ids

    assert ids(input_ids=prompt) == ids(input_ids=prompt, input_embeds=rows) == with_prompt
    assert ids(input_embeds=rows) == ids(input_ids=prompt, penalty_scope="generated") == without


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_large_penalty_forbids_repeats(client, penalty):
    assert len(set(generate(client, 100).token_ids)) < 100
    assert len(set(generate(client, 100, **{penalty: 100}).token_ids)) == 100


def test_bias_and_bad_words_steer(client, target, expected):
    (letter,) = target.tokenizer.encode("z")
    assert generate(client, 3, logit_bias={letter: 100}).text == "zzz"
    assert generate(client, 3, word_bias={"z": 100}).text == "zzz"
    assert letter not in generate(client, word_bias={"z": 100}, bad_words=["z"]).token_ids
    banned = [expected()[1:3]]
    assert generate(client, bad_ids=banned).token_ids == expected(bad_words_ids=banned) != expected()


def test_guides_shape_the_text(client):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    schema |= {"type": "object", "x-guidance": {"whitespace_flexible": False}}
    answer = client.generate(PROMPT, json_schema=schema, max_tokens=50)
    assert json.loads(answer.text) in ({"ok": True}, {"ok": False})
    assert re.fullmatch(r"\d{3}", client.generate(PROMPT, regex="[0-9]{3}").text)
    assert client.generate(PROMPT, grammar='root ::= "yes" | "no"').text in ("yes", "no")


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_log_probs_and_logits_are_the_models(client, target, method):
    returns = {f"return_{name}": True for name in ("log_probs", "context_logits", "generation_logits", "token_bytes")}
    answer = getattr(client, method)(PROMPT, max_tokens=20, ignore_eos=True, num_top_log_probs=3, **returns)
    answer = answer.answer() if method == "stream" else answer
    prompt, live = target.tokenizer.encode(PROMPT), len(target.tokenizer)
    logits = target.text(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, :, :live]
    np.testing.assert_allclose(answer.context_logits[:, :live], logits[: len(prompt)], atol=1e-3)
    np.testing.assert_allclose(answer.generation_logits[:, :live], logits[len(prompt) - 1 :], atol=1e-3)
    best = logits[len(prompt) - 1 :].log_softmax(-1).topk(3)
    np.testing.assert_allclose(answer.log_probs, best.values[:, 0], atol=1e-3)
    assert [list(top) for top in answer.top_log_probs] == best.indices.tolist()
    assert b"".join(answer.token_bytes).decode(errors="replace") == answer.text
    assert [top[0] for top in answer.top_token_bytes] == answer.token_bytes


def test_samples_stream_side_by_side(client):
    options = {"temperature": 1.5, "seed": 3, "num_return_sequences": 3, "max_tokens": 30, "ignore_eos": True}
    whole, streamed = client.generate(PROMPT, **options), client.stream(PROMPT, **options).answer()
    ids = [sequence.token_ids for sequence in whole.sequences]
    assert ids == [sequence.token_ids for sequence in streamed.sequences]
    assert len(set(map(tuple, ids))) == 3


def test_beams_come_best_first_each_at_its_own_length(client, expected):
    end = expected()[1]
    beams = client.generate(PROMPT, beam_width=4, max_tokens=6, end_id=end, return_log_probs=True).sequences
    assert [beam.sequence_index for beam in beams] == [0, 1, 2, 3]
    assert {beam.finish_reason for beam in beams} == {"stop", "length"}
    assert all(-1 not in beam.token_ids and len(beam.log_probs) == len(beam.token_ids) for beam in beams)
    assert generate(client, 6, beam_width=4).token_ids == expected(6, num_beams=4, length_penalty=0.0)


def test_the_status_promises_no_exactness_on_a_cpu(client):
    assert (client.status()["exact"], client.status()["kv_cache_dtype"]) == (None, "float32")
