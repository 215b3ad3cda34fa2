"""An agent's conversation on published weights: its history is never read twice."""

import json
import os

import pytest

from draftline.config import load_settings
from draftline.kernels.records import PAGE
from draftline.local import LocalEngine
from tests.support.hub import SMOLLM2, skip_unless_served

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

CITIES = ["Oslo", "Lima", "Łódź", "Cairo", "Perth"]
SCHEMA = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": SCHEMA | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": WEATHER}]


def converse(engine, drafts):
    """Ten answers: for each city a call, then a reply to its result."""
    chat, answers = [], []

    def ask(**options):
        options |= {"return_cached_tokens": True, "cache_salt": str(drafts)}
        answers.append(engine.generate(messages=chat, tools=TOOLS, num_draft_tokens=drafts, **options))
        return answers[-1]

    for degrees, city in enumerate(CITIES):
        chat.append({"role": "user", "content": f"What is the weather in {city}?"})
        (call,) = ask(tool_choice="required", parallel_tool_calls=False).tool_calls
        function = {"name": call.name, "arguments": call.arguments}
        chat.append({"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]})
        chat.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"degrees": degrees})})
        reply = ask(tool_choice="none", max_tokens=24)
        chat.append({"role": "assistant", "content": reply.text})
    return answers


@pytest.fixture(scope="module", params=[SMOLLM2, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def conversations(request):
    skip_unless_served(name := request.param)
    values = {"model": name, "draft": "ngram", "target_device": os.environ.get("DRAFTLINE_TEST_DEVICE", "cpu")}
    with LocalEngine(load_settings(None, values | {"engine.kv_cache_gib": 0.25})) as engine:
        return {drafts: converse(engine, drafts) for drafts in (0, 5)}


@pytest.mark.parametrize("drafts", [0, 5])
def test_each_turn_reads_only_its_new_tokens(conversations, drafts):
    answers = conversations[drafts]
    seen_before = [answer.prompt_tokens + len(answer.token_ids) for answer in answers[:-1]]
    read_again = [seen - answer.cached_tokens for seen, answer in zip(seen_before, answers[1:], strict=True)]
    assert (len(answers), answers[0].cached_tokens) == (10, 0)
    assert max(read_again) <= PAGE, read_again


def test_the_conversation_is_the_same_for_0_and_5_drafts(conversations):
    plain, drafted = (
        [(answer.token_ids, [(call.name, call.arguments) for call in answer.tool_calls]) for answer in answers]
        for answers in conversations.values()
    )
    assert plain == drafted
    assert sum(answer.accepted_draft_tokens for answer in conversations[5]) > 0
