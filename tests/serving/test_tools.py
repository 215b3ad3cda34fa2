"""Tools and reasoning below the gateway. The models are random, so guides stand in for their will."""

import asyncio
import json

import pytest

from draftline.config import load_settings
from draftline.local import LocalEngine
from draftline_client import AsyncClient, Client, InvalidRequestError
from tests.support.tiny_models import save_blurred_copy, save_tiny_model
from tests.support.tiny_tokenizers import CHATML, byte_level_tokenizer
from tests.support.tiny_vision import user_message

CHAT = user_message("Is it raining?")
CITIES = ["Łódź", "Oslo", "Lima"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": CITIES}, "hourly": {"type": "boolean"}},
    "required": ["city", "hourly"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("rain", "wind")]
FORCED = {"messages": CHAT, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
THINKING_TEMPLATE = CHATML + "{{ '<think>\n' if enable_thinking is not false else '<think>\n\n</think>\n\n' }}"


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def parsed(answer):
    return answer.reasoning, answer.text, calls_of(answer), answer.token_ids, answer.finish_reason


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("thinker"), byte_level_tokenizer(chat_template=THINKING_TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    model = save_tiny_model(root / "target", tokenizer=tokenizer, max_position_embeddings=2048)
    save_blurred_copy(model, root / "draft", tokenizer=tokenizer)
    values = {"model": str(root / "target"), "draft": str(root / "draft"), "target_device": "cpu"}
    with LocalEngine(load_settings(None, values | {"engine.kv_cache_gib": 0.1})) as engine:
        yield engine


def test_a_call_is_the_same_for_0_and_5_drafts_streamed_or_not(client):
    plain, drafted = (client.generate(**FORCED, num_draft_tokens=drafts) for drafts in (0, 5))
    streamed = client.stream(**FORCED, num_draft_tokens=5).answer()
    ((name, arguments),) = calls_of(plain)

    assert name in ("rain", "wind") and arguments["city"] in CITIES
    assert (plain.text, plain.finish_reason) == ("", "tool_calls")
    assert parsed(plain) == parsed(drafted) == parsed(streamed)
    assert plain.draft_tokens == 0 < drafted.accepted_draft_tokens
    assert len({answer.tool_calls[0].id for answer in (plain, drafted, streamed)}) == 3


def test_every_route_gives_the_same_call(server, photo):
    async def on_a_feed():
        async with AsyncClient(server.url) as client:
            return await (await client.stream(**options)).answer()

    options = FORCED | {"messages": user_message(None, "Is it raining here?"), "images": [photo]}
    options["tool_choice"] = {"type": "function", "function": {"name": "wind"}}
    direct = server.client.generate(**options)
    with Client(server.url, model="ensemble") as client:
        others = [client.generate(**options), asyncio.run(on_a_feed())]
    encoded = server.client.encode(**options)
    others.append(server.client.generate(**encoded, tools=TOOLS, tool_choice=options["tool_choice"]))

    assert [name for name, _ in calls_of(direct)] == ["wind"]
    assert [parsed(other) for other in others] == [parsed(direct)] * 3
    assert '"name": "wind"' in server.client.detokenize(encoded["input_ids"])


def test_a_unary_call_carries_each_samples_call(server):
    inputs = FORCED | {"messages": json.dumps(CHAT), "tools": json.dumps(TOOLS), "num_return_sequences": 2}
    outputs = server.infer("orchestrator_unary", **inputs, top_p=1.0)
    assert outputs["finish_reason"].tolist() == [[b"tool_calls"] * 2]
    arguments = [json.loads(text) for calls in outputs["tool_calls"][0] for _, _, text in json.loads(calls)]
    assert [list(each) for each in arguments] == [["city", "hourly"]] * 2


@pytest.mark.parametrize(("limit", "reason"), [({"max_tokens": 30}, "length"), ({"stop_words": ["}}"]}, "stop")])
def test_a_call_that_was_cut_off_is_not_reported(client, limit, reason):
    answer = client.generate(**FORCED, **limit)
    assert (answer.tool_calls, answer.finish_reason) == ([], reason)
    assert answer.text.startswith("<tool_call>")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 2}])
def test_the_budget_ends_the_reasoning_and_the_call_follows(thinker, sampling):
    options = FORCED | sampling | {"thinking_budget": 9}
    plain, drafted = thinker.generate(**options, num_draft_tokens=0), thinker.generate(**options, num_draft_tokens=5)
    assert plain.reasoning == thinker.detokenize(plain.token_ids[:9]) and plain.reasoning_tokens == 9
    assert (plain.text, len(plain.tool_calls)) == ("", 1)
    assert parsed(plain) == parsed(drafted) == parsed(thinker.stream(**options).answer())


def test_a_schema_applies_after_the_reasoning(thinker):
    answer = thinker.generate(messages=CHAT, json_schema=SCHEMA, thinking_budget=5)
    assert answer.reasoning and json.loads(answer.text)["city"] in CITIES


def test_reasoning_is_set_apart_only_on_request(thinker):
    plain, apart = (thinker.generate(messages=CHAT, max_tokens=8, parse_reasoning=asked) for asked in (None, True))
    assert plain.text and (plain.reasoning, apart.reasoning, apart.text) == ("", plain.text, "")


@pytest.mark.parametrize("off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_the_template_can_turn_reasoning_off(thinker, off):
    assert thinker.detokenize(thinker.tokenize(messages=CHAT, **off)).endswith("</think>\n\n")
    answer = thinker.generate(messages=CHAT, max_tokens=8, parse_reasoning=True, **off)
    assert answer.text and not answer.reasoning


def test_reasoning_options_change_nothing_on_a_model_that_does_not_reason(client):
    options = {"parse_reasoning": True, "thinking_budget": 2, "reasoning_effort": "high"}
    plain = client.generate(messages=CHAT, max_tokens=12)
    assert parsed(client.generate(messages=CHAT, max_tokens=12, **options)) == parsed(plain)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "Red, orange,<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "Red, orange,<|im_end|>\n"),
        ({"continue_final_message": True}, "Red, orange,"),
    ],
)
@pytest.mark.parametrize("image_count", [0, 1])
def test_the_last_turn_is_closed_or_left_open(client, photo, options, ending, image_count):
    chat = [*user_message(*[None] * image_count, "Colours?"), {"role": "assistant", "content": "Red, orange,"}]
    assert client.detokenize(client.tokenize(messages=chat, images=[photo] * image_count, **options)).endswith(ending)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Go", "tools": TOOLS}, "tools must come with messages"),
        ({"messages": CHAT, "tools": TOOLS[0]}, "tools must be a JSON list"),
        ({"messages": CHAT, "tool_choice": "required"}, "tool_choice"),
        ({"messages": CHAT, "thinking_budget": -1}, "thinking_budget must be 0 or more"),
        ({**FORCED, "beam_width": 2}, "cannot be combined"),
    ],
)
def test_a_bad_chat_option_is_refused_by_name(client, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        client.generate(**options)
