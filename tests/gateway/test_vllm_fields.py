"""What vLLM's users send, and the routes beside `/v1`."""

import json

import pytest

from tests.support.agent_requests import CITY
from tests.support.tiny_vision import tiny, user_message


@pytest.fixture
def tokenizer():
    return tiny("idefics3").processor.tokenizer


@pytest.fixture
def say(chat):
    def first_choice(**fields):
        return chat(extra_body=fields).choices[0]

    return first_choice


@pytest.mark.parametrize(
    "guide",
    [
        {"structured_outputs": {"json": {"const": 42}}},
        {"structured_outputs": {"regex": "42"}},
        {"structured_outputs": {"choice": ["42"]}},
        {"structured_outputs": {"grammar": 'root ::= "42"'}},
        {"guided_json": '{"const": 42}'},
        {"guided_regex": "42"},
        {"guided_choice": ["42"]},
        {"guided_grammar": 'root ::= "42"'},
        {"regex": "42", "response_format": {"type": "text"}},
        {"grammar": 'root ::= "42"'},
    ],
    ids=str,
)
def test_each_spelling_of_a_guide_holds(say, guide):
    assert say(**guide).message.content == "42"


@pytest.mark.parametrize("blank", [" ", "\n"])
def test_json_ends_though_whitespace_is_favoured(say, tokenizer, blank):
    bias = dict.fromkeys(tokenizer.encode(blank), 100)

    choice = say(guided_json=CITY, logit_bias=bias, max_tokens=400)

    assert (choice.finish_reason, list(json.loads(choice.message.content))) == ("stop", ["city"])


def test_only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced(http):
    def post(strict):
        schema = {"schema": {"type": "array", "uniqueItems": True}, "strict": strict}
        body = {"prompt": "List:", "response_format": {"type": "json_schema", "json_schema": schema}}
        return http.post("/v1/completions", json=body).json()

    assert post(False)["choices"][0]["text"].startswith("[")
    assert "uniqueItems" in post(True)["error"]["message"]


def test_a_min_p_of_one_is_greedy(say):
    assert say(temperature=3, min_p=1) == say() != say(temperature=3, seed=1)


def test_a_seed_of_minus_one_is_a_new_seed_each_time(say):
    assert len({say(temperature=1.5, seed=-1).message.content for _ in range(3)}) == 3


def test_a_stop_token_ends_the_answer(say, tokenizer):
    (seven,) = tokenizer.encode("7")

    choice = say(logit_bias={seven: 100}, stop_token_ids=[seven])

    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == ("", "stop", seven)


def test_a_stop_word_can_stay_counts_as_tokens_and_waits_for_min_tokens(chat, say, tokenizer):
    sevens = {"logit_bias": dict.fromkeys(tokenizer.encode("7"), 100), "stop": "77"}

    cut = chat(logprobs=True, **sevens)

    assert (cut.choices[0].message.content, cut.choices[0].stop_reason) == ("", "77")
    assert cut.usage.completion_tokens == len(cut.choices[0].logprobs.content) == 2
    assert say(include_stop_str_in_output=True, **sevens).message.content == "77"
    assert chat(extra_body={"min_tokens": 9}, **sevens).usage.completion_tokens == 9


def test_a_special_token_has_text_and_can_be_a_stop_word(say, tokenizer):
    forced = {"logit_bias": {tokenizer.convert_tokens_to_ids("<|im_start|>"): 100}, "max_tokens": 2}

    hidden = say(logprobs=True, **forced)

    assert (hidden.message.content, hidden.logprobs.content[0].token) == ("", "<|im_start|>")
    assert say(skip_special_tokens=False, **forced).message.content == "<|im_start|>" * 2
    assert say(stop="<|im_start|>", **forced).finish_reason == "stop"


def test_usage_counts_cached_tokens_and_accepted_drafts(chat, server):
    question = "A question that is long enough to fill a few blocks of the cache."
    options = {"num_draft_tokens": 3, "cache_salt": "usage"}
    expected = server.client.generate(messages=user_message(question), max_tokens=12, **options)

    usage = chat(question, prediction={"type": "content", "content": "Blue."}, extra_body=options).usage

    drafts = usage.completion_tokens_details
    assert 0 < usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens <= 16
    assert drafts.accepted_prediction_tokens == expected.accepted_draft_tokens > 0
    assert drafts.accepted_prediction_tokens + drafts.rejected_prediction_tokens == expected.draft_tokens


@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": True}, {"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_a_chat_is_tokenized_as_by_transformers(http, chat, options):
    processor = tiny("idefics3").processor
    messages = [*user_message("Colours?"), {"role": "assistant", "content": [{"type": "text", "text": "Red, orange,"}]}]
    expected = processor.tokenizer.encode(processor.apply_chat_template(messages, tokenize=False, **options))

    reply = http.post("/tokenize", json={"messages": messages, **options}).json()

    assert reply["tokens"] == expected
    assert reply["count"] == len(expected) == chat(messages=messages, extra_body=options).usage.prompt_tokens


def test_text_parts_are_kept_apart(http, tokenizer):
    ids = http.post("/tokenize", json={"messages": user_message("Name a fruit", "Be brief")}).json()["tokens"]

    assert "Name a fruit\nBe brief" in tokenizer.decode(ids)


@pytest.mark.parametrize("text", ["café 龘<|im_end|>", ""])
def test_a_text_goes_to_ids_and_back(http, tokenizer, text):
    ids = http.post("/tokenize", json={"prompt": text}).json()["tokens"]

    assert ids == tokenizer.encode(text)
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}
    assert http.get("/tokenizer_info").json()["eos_token"] == tokenizer.eos_token
