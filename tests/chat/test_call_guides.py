import json
import pickle

import jsonschema
import numpy as np
import pytest

from draftline.chat.formats.base import Call
from draftline.chat.options import parse_options
from draftline.config.limits import Limits
from draftline.engine.request import Guide
from draftline.engine.sampling.chat_guides import chat_guide
from draftline.errors import InvalidRequest
from tests.chat.families import CALLS, TOOLS, family, tool

NODE = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}, "next": {"$ref": "#/$defs/node"}},
    "required": ["n"],
    "additionalProperties": False,
}
PROPERTIES = {
    "text": {"type": "string"},
    "unit": {"enum": ["cm", "c", "1", 2, None]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
    "word": {"type": "string", "minLength": 2, "maxLength": 4},
    "day": {"type": "string", "format": "date"},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    "either": {"type": ["string", "integer"], "maxLength": 2, "minimum": 50, "maximum": 60},
    "flag": {"type": "boolean"},
    "list": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 3},
    "tree": {"$ref": "#/$defs/node"},
}
RICH = tool("rich", PROPERTIES, ["code", "tree"], strict=True)
RICH["function"]["parameters"] |= {"$defs": {"node": NODE}, "additionalProperties": False}
STRICT = [{**each, "function": each["function"] | {"strict": True}} for each in TOOLS]
ANSWER = Guide("json_schema", json.dumps({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}))


def written(model, *calls, text=""):
    return model.chat.calls.write_all([Call(*call) for call in calls], text)


def test_whatever_a_forced_model_picks_is_a_valid_call(each):
    matcher = each.matcher("</think>", tools=[RICH], tool_choice={"type": "function", "function": {"name": "rich"}})
    keys = set()
    for seed in range(15):
        parsed = each.parse(ids := each.wander(matcher, seed), "</think>", tools=[RICH])
        assert (parsed.text, len(parsed.calls)) == ("", 1), each.tokenizer.decode(ids, False)
        schema, arguments = RICH["function"]["parameters"], parsed.calls[0][1]
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
        keys |= arguments.keys()
    assert len(keys) > 5


def test_required_takes_calls_and_nothing_else(each):
    matcher = each.matcher(tools=TOOLS, tool_choice="required")
    assert each.allows(matcher, each.sample)
    for wrong in (("forecast", {}), ("forecast", {"city": "Ely", "days": "x"}), ("other", {}), ("clock", {"a": 1})):
        assert not each.allows(matcher, written(each, wrong))
    assert not each.allows(matcher, "Hello")
    assert not each.allows(matcher, "")


def test_a_named_tool_is_called_once(each):
    matcher = each.matcher(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}})
    answers = [written(each, *calls) for calls in ([CALLS[1]], [CALLS[0]], [CALLS[1]] * 2)]
    assert [each.allows(matcher, answer) for answer in answers] == [True, False, False]


def test_strict_leaves_the_choice_to_the_model(each):
    matcher, text = each.matcher(tools=STRICT), "" if each.name == "llama3" else "One <moment."
    assert each.allows(matcher, "Just <text> {and} more")
    assert each.allows(matcher, written(each, *each.calls, text=text))
    assert not each.allows(matcher, written(each, ("forecast", {"days": 2}), text=text))


def test_one_call_at_most_with_any_arguments(each):
    matcher = each.matcher(tools=TOOLS, parallel_tool_calls=False)
    assert each.allows(matcher, written(each, ("forecast", {"days": [1], "town": "Ely"})))
    assert not each.allows(matcher, written(each, *CALLS))


def test_none_bans_the_marker(qwen):
    matcher = qwen.matcher(tools=TOOLS, tool_choice="none")
    assert qwen.allows(matcher, "<think>Hm</think>Hello")
    assert not qwen.allows(matcher, qwen.sample)


def test_a_free_choice_needs_no_guide_and_guides_travel(qwen):
    def guide(**options):
        return chat_guide(qwen.chat, parse_options(options, Limits()), np.array([5]), None)

    assert guide(tools=TOOLS) is None
    forced = guide(tools=TOOLS, tool_choice="required")
    assert {pickle.loads(pickle.dumps(forced)), guide(tools=TOOLS, tool_choice="required")} == {forced}


@pytest.mark.parametrize(
    ("guide", "answer"),
    [(ANSWER, '{"a": 1}'), (Guide("regex", "a/b+"), "a/bb"), (Guide("ebnf_grammar", 'root ::= "x" "y"+'), "xyy")],
)
def test_a_guide_applies_after_the_reasoning(qwen, guide, answer):
    may, has_begun, is_over = (qwen.matcher(prompt, guide) for prompt in ("", "<think>\n", "</think>\n\n"))
    assert qwen.allows(may, answer)
    assert qwen.allows(may, f"<think>\nAnything {{\n</think>\n\n{answer}")
    assert qwen.allows(has_begun, f"Anything</think>{answer}")
    assert qwen.allows(is_over, answer)
    assert not qwen.allows(may, "<think>Anything</think>Anything")
    assert not qwen.allows(has_begun, answer)
    assert not qwen.allows(is_over, f"<think></think>{answer}")


def test_with_tools_and_a_schema_the_answer_is_either(each):
    matcher = each.matcher(guide=ANSWER, tools=TOOLS)
    assert [each.allows(matcher, answer) for answer in (each.sample, '{"a": 1}', "Hello")] == [True, True, False]


@pytest.mark.parametrize("name", ["qwen", "mistral", "gemma4"])
@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_budget_ends_the_reasoning(name, budget):
    model = family(name, True)
    prompt = model.chat.thinking.open
    matcher = model.matcher(prompt, tools=TOOLS[1:], tool_choice="required", thinking_token_budget=budget)
    answers = [model.parse(model.wander(matcher, seed), prompt) for seed in range(20)]
    assert max(answer.reasoning_tokens for answer in answers) == budget
    assert all(answer.calls and not answer.text for answer in answers)


@pytest.mark.parametrize("name", ["qwen", "qwen3.5", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "string", "format": "directory-path"}, "/tmp", "directory-path"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"a": 1}, "propertyNames"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_of_a_strict_tool(name, schema, value, cause):
    model = family(name, True)
    matcher = model.matcher(tools=[tool("odd", {"a": schema})], tool_choice="required")
    assert model.allows(matcher, written(model, ("odd", {"a": value})))
    with pytest.raises(InvalidRequest, match=f"tool odd .*{cause}"):
        model.matcher(tools=[*TOOLS, tool("odd", {"a": schema}, strict=True)])


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [("b+", "abc", "ac"), ("^a/b", "a/bc", "ca/b"), ("^a$|^b$", "b", "ab"), ("a\\$", "a$x", "a")],
)
def test_a_pattern_is_anchored_only_where_it_says_so(name, pattern, good, bad):
    model = family(name, True)
    matcher = model.matcher(tools=[tool("f", {"a": {"type": "string", "pattern": pattern}})], tool_choice="required")
    assert [model.allows(matcher, written(model, ("f", {"a": text}))) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize("name", ["qwen", "qwen3.5", "gemma4", "granite3.1"])
def test_a_long_tool_list_is_within_the_limits(name):
    model = family(name, True)
    tools = [{**RICH, "function": RICH["function"] | {"name": f"tool_{n}"}} for n in range(256)]
    call = "tool_255", {"code": "AB1", "tree": {"n": 3}}
    answer = written(model, call)
    if name == "granite3.1":  # Among so many, the name comes first.
        answer = f"<tool_call>[{json.dumps({'name': call[0], 'arguments': call[1]})}]"
    assert model.allows(model.matcher(tools=tools, tool_choice="required"), answer)


def test_llamas_json_answer_may_begin_as_a_call_does():
    model = family("llama3", True)
    person = Guide("json_schema", json.dumps({"properties": {"name": {"type": "string"}}, "required": ["name"]}))
    matcher = model.matcher(guide=person, tools=STRICT)
    assert all(model.allows(matcher, answer) for answer in ('{"name": "Ada"}', '{\n"name":"for"}', model.sample))
    assert model.allows(model.matcher(tools=STRICT), '{"city": "Ely"}')


def test_a_named_calls_forced_opening_is_what_the_masks_allow_one_by_one(each):
    prompt = each.chat.thinking.close if each.chat.thinking else ""
    matcher = each.matcher(prompt, tools=[RICH], tool_choice={"type": "function", "function": {"name": "rich"}})
    opening = matcher.compute_ff_tokens()
    assert opening
    for token in opening:
        assert int.from_bytes(matcher.compute_bitmask(), "little") == 1 << token
        assert matcher.consume_token(token)
