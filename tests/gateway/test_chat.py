import json

import numpy as np
import pytest
import torch

from tests.support.tiny_vision import generate, image_file, image_part, picture, tiny, user_message

LOWER_CASE = {"type": "string", "pattern": "^[a-z]{12}$"}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def streamed_text(chunks, index=0):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices if choice.index == index)


def test_a_streamed_answer_about_two_images_equals_transformers(chat):
    oracle, images = tiny("idefics3"), [picture(60, 40, seed=1), picture(40, 40, seed=2)]
    inputs = oracle.inputs(user_message(None, "Which is bigger?", None), images)
    expected = oracle.processor.tokenizer.decode(generate(oracle, 12, **inputs), skip_special_tokens=True)
    first, second = (image_part(image_file(image)) for image in images)

    *chunks, last = chat(
        [first, {"type": "text", "text": "Which is bigger?"}, second],
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )

    assert streamed_text(chunks) == expected.lstrip(" ")
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (inputs["input_ids"].shape[1], 12)


def test_a_colocated_server_calls_only_the_vision_encoder_for_a_picture(server, chat):
    def calls():
        metrics, stages = server.metrics(), ("vision_encoder", "projector", "embedding_fuser")
        return np.array([metrics[f'nv_inference_request_success{{model="{name}",version="1"}}'] for name in stages])

    before = calls()
    chat([image_part(image_file(picture(50, 40, seed=3))), {"type": "text", "text": "What is this?"}])
    assert (calls() - before).tolist() == [1, 0, 0]


def test_it_samples_by_default_and_a_seed_repeats_the_sample(chat):
    def sample(**options):
        return chat(temperature=None, **options).choices[0].message.content

    assert sample(seed=-7) == sample(seed=-7, extra_body={"num_draft_tokens": 0}) != sample(seed=8)
    assert sample() != sample()


def test_several_choices_stream_as_they_come_whole_and_count_the_prompt_once(chat):
    options = {"n": 3, "temperature": 1, "seed": 1, "max_completion_tokens": 5, "extra_body": {"ignore_eos": True}}
    whole, chunks = chat(**options), list(chat(stream=True, **options))

    texts = [choice.message.content for choice in whole.choices]
    assert texts == [streamed_text(chunks, index) for index in range(3)]
    assert len(set(texts)) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (chat().usage.prompt_tokens, 15)


def test_a_stop_word_ends_the_answer_and_is_left_out(chat):
    options = {"response_format": schema_format(LOWER_CASE), "max_tokens": 30}
    text = chat(**options).choices[0].message.content
    stop = text[6:10]

    (choice,) = chat(stop=stop, **options).choices

    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert streamed_text(chat(stop=["", stop], stream=True, **options)) == choice.message.content


def test_log_probabilities_equal_transformers(chat):
    oracle = tiny("idefics3")
    logits = oracle.model(**oracle.inputs(user_message("Hello"), [])).logits[0, -1, : len(oracle.processor.tokenizer)]
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 4}

    (choice,) = chat("Hello", **options).choices
    streamed = [entry for chunk in chat("Hello", stream=True, **options) for entry in chunk.choices[0].logprobs.content]

    first = choice.logprobs.content[0]
    expected = torch.log_softmax(logits, 0).topk(3).values.tolist()
    assert [rival.logprob for rival in first.top_logprobs] == pytest.approx(expected, abs=1e-3)
    assert (first.bytes, first.logprob) == (first.top_logprobs[0].bytes, first.top_logprobs[0].logprob)
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in choice.logprobs.content]


def test_response_formats_guide_the_answer(chat):
    schema = {
        "type": "object",
        "properties": {"ok": {"enum": [True]}},
        "required": ["ok"],
        "additionalProperties": False,
    }

    assert json.loads(chat(response_format=schema_format(schema), max_tokens=200).choices[0].message.content)["ok"]
    assert (
        chat(response_format={"type": "json_object", "schema": {"type": "array"}}).choices[0].message.content[0] == "["
    )
    assert chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_penalties_leave_the_prompt_out(chat):
    favoured = {str(tiny("idefics3").processor.tokenizer.convert_tokens_to_ids("7")): 50}

    text = chat("7777777", logit_bias=favoured, presence_penalty=100, max_tokens=2).choices[0].message.content

    assert text.startswith("7") and text.count("7") == 1


def test_fields_that_ask_for_nothing_are_accepted(chat):
    assert chat(user="me", tools=[], tool_choice="none", stop=None).choices == chat().choices


def test_a_top_p_of_zero_is_greedy_whatever_top_k_says(chat):
    assert chat(temperature=5, top_p=0, extra_body={"top_k": 40}).choices == chat().choices


def test_only_requests_with_one_salt_share_a_prefix(server, chat):
    def cached_tokens(salt):
        before = server.client.status()["cached_prompt_tokens"]
        chat(
            "A question that is long enough to fill a few blocks. " * 2, extra_body={"cache_salt": salt, "priority": 1}
        )
        return server.client.status()["cached_prompt_tokens"] - before

    assert [cached_tokens(salt) > 0 for salt in ("one", "two", "one")] == [False, False, True]
