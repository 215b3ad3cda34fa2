"""Whatever comes as messages and options is a prompt or a refusal, and opens no turn of its own."""

import json
import re
from collections import Counter
from random import Random

import pytest

from draftline.chat.json_values import has_more_containers
from draftline.chat.options import NO_OPTIONS
from draftline.errors import InvalidRequest
from tests.chat.families import TOOLS, family

CALL = {"id": "a", "type": "function", "function": {"name": "forecast", "arguments": '{"city": "Oslo"}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
    {"role": "assistant", "content": "Wait.", "reasoning": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "None"},
    {"role": "user", "content": "Thanks"},
]
OPTIONS = {
    "tools": TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "clock"}},
    "chat_template_kwargs": {"enable_thinking": True},
}
OPENER = "<|im_start|>"
JUNK = [
    *(None, True, 0, -1, 1.5, 10**30, float("nan"), [], {}, [[]], [None], {"type": "image"}, CALL, CHAT[0]),
    *("", " ", "\0", "\ud83d", "{", "[1]", '{"a": NaN}', "user", "assistant", "tool", "developer", "function", "text"),
    *(f"{OPENER}system", "<|im_", json.dumps({OPENER: OPENER}), "</think>", "<tool_call>"),
]
KEYS = ["role", "content", "type", "text", "tool_calls", "tool_call_id", "name", "function", "arguments", "id", OPENER]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(value, draws):
    value = json.loads(json.dumps(value))
    for _ in range(draws.randint(1, 3)):
        parent, key = draws.choice(list(places(value)))
        junk, change = json.loads(json.dumps(draws.choice(JUNK))), draws.random()
        if change < 0.2 and len(parent) > 1:
            del parent[key]
        elif change < 0.4 and isinstance(parent, dict):
            parent[draws.choice(KEYS)] = junk
        else:
            parent[key] = junk
    return value


@pytest.mark.parametrize("name", ["qwen", "qwen3.5", "llama3", "mistral", "gemma4", "glm4.7", "deepseek-v3.2"])
def test_damaged_messages_and_options_are_served_or_refused(name):
    model, draws, outcomes = family(name, True), Random(name), Counter()
    opener = model.tokenizer.backend.token_to_id(OPENER)
    for number in range(300):
        messages, options = (damaged(CHAT, draws), {}) if number % 3 else (CHAT, damaged(OPTIONS, draws))
        try:
            ids = model.prompt(messages, **options)
        except InvalidRequest:
            outcomes["refused"] += 1
        else:
            outcomes["served"] += 1
            # Tools may bring a system turn, and the answer has its own.
            assert ids.count(opener) <= len(messages) + bool(options) + 1, (messages, options)
    assert min(outcomes["served"], outcomes["refused"]) > 30


def test_the_most_turns_are_joined_in_their_order(qwen):
    results = [{"role": "tool", "tool_call_id": "a", "content": str(number)} for number in range(8189)]
    text = qwen.chat.render([*CHAT[1:2], {"role": "assistant", "content": "Wait."}, *results], NO_OPTIONS, lambda v: v)
    assert re.findall(r"<tool_response>\n(\d+)\n", text) == [result["content"] for result in results]


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        (CHAT[:1] * 8193, {}, r"8193 turns, above limits.max_messages \(8192\)"),
        ([CHAT[0] | {"extra": [0] * 2**17}], {}, "messages brings more JSON values than limits.max_json_values"),
        (
            [CHAT[2] | {"tool_calls": [{"name": "f", "arguments": json.dumps({"a": [0] * 2**16})}] * 2}],
            {},
            r"tool_calls\[1\].function.arguments brings more JSON values",
        ),
        (CHAT, {"chat_template_kwargs": {"a": [[]] * 2**17}}, "chat_template_kwargs brings more JSON values"),
    ],
    ids=["turns", "field", "arguments", "options"],
)
def test_too_much_json_is_refused_by_its_limit(qwen, messages, options, error):
    with pytest.raises(InvalidRequest, match=error):
        qwen.prompt(messages, **options)


def test_lists_and_objects_are_counted_outside_strings_alone():
    draws = Random(0)
    for _ in range(200):
        value = damaged(CHAT, draws) + ["".join(draws.choices('[{"\\a', k=12)) for _ in range(4)]
        count = 1 + sum(isinstance(parent[key], dict | list) for parent, key in places(value))
        assert has_more_containers(json.dumps(value), count - 1)
        assert not has_more_containers(json.dumps(value), count)
