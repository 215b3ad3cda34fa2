import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.chat.events import Text
from draftline.chat.formats.base import Call
from draftline.chat.formats.known import FORMATS
from draftline.chat.markers import SYMBOL
from draftline.chat.options import parse_options
from draftline.config.limits import Limits
from tests.chat.families import CALLS, SAMPLES, TOOLS, Parsed, family, gathered, tool

AWKWARD = ['"', "\\", "\n", " ", "{", "]", "<", ">", ":", ",", "龘", "1", "true", "</parameter>", "<think>", "a"]
texts = st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def test_every_format_has_a_sample():
    assert SAMPLES.keys() == FORMATS.keys()


def test_calls_are_read_and_written_as_the_models_write_them(each):
    assert each.parse(each.sample) == Parsed("", "", each.calls)
    assert each.chat.calls.write_all([Call(*call) for call in each.calls]) == each.sample


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("qwen", "", "<think>\nRain?\n\nAsk.\n</think>\n\n  One moment.\n"),
        ("qwen3.5", "<think>\n", "Rain?\n\nAsk.\n</think>\n\n  One moment.\n\n"),
        ("glm4.5", "", "\n<think>Rain?\n\nAsk.</think>\n  One moment.\n"),
        ("mistral", "", "[THINK]Rain?\n\nAsk.[/THINK]  One moment."),
        ("gemma4", "", "<|channel>thought\nRain?\n\nAsk.\n<channel|>  One moment."),
        ("deepseek-v3.2", "<think>", "Rain?\n\nAsk.</think>  One moment.\n\n"),
    ],
)
def test_reasoning_text_and_calls_come_apart(name, prompt, answer):
    model = family(name, True)
    parsed = model.parse(answer + model.sample, prompt)
    assert (parsed.reasoning, parsed.text, parsed.calls) == ("Rain?\n\nAsk.", "  One moment.", CALLS)


def test_reasoning_tokens_are_those_between_the_markers(qwen):
    assert qwen.parse("<think>The ferry</think>leaves").reasoning_tokens == len(qwen.ids("The ferry"))


def test_a_call_in_the_reasoning_is_only_thought_of(qwen):
    parsed = qwen.parse(f"<think>{qwen.sample}</think>No.")
    assert (parsed.reasoning, parsed.text, parsed.calls) == (qwen.sample, "No.", [])


def test_a_spelled_marker_is_text_where_the_marker_is_a_token(qwen):
    answer = f"<think>x</think>{qwen.sample}"
    assert qwen.parse(qwen.spelled(answer)) == Parsed("", answer, [])
    assert qwen.parse("Hello", prompt=qwen.spelled("<think>")) == Parsed("", "Hello", [])


def test_a_continued_turn_goes_on_where_it_stopped(qwen):
    long = "and so on " * 20
    inside = qwen.parse("\nmore</think>Done", f"<think>{long}", continue_final_message=True)
    after = qwen.parse("\nmore", f"<think>x</think>{long}", continue_final_message=True)
    assert (inside.reasoning, inside.text, after.reasoning, after.text) == ("\nmore", "Done", "", "\nmore")


def test_text_is_passed_on_as_soon_as_it_cannot_be_a_marker():
    parser = family("qwen", False).chat.parser(parse_options({"tools": TOOLS}, Limits()), np.array([5]))
    assert [parser.feed([(5, text)]) for text in ("a <to", "ol", "s")] == [[Text("a ")], [], [Text("<tools")]]


def test_a_cut_call_is_never_reported(each):
    ids, counts = each.ids(each.sample), []
    first_end = len(each.chat.calls.write_all([Call(*CALLS[0])])) - len(each.chat.calls.last)
    for length in range(len(ids)):
        cut, stopped = each.parse(ids[:length], is_cut=True), each.parse(ids[:length])
        assert cut.calls == each.calls[: len(cut.calls)]
        assert stopped.calls == each.calls[: len(stopped.calls)]
        if len(shown := each.tokenizer.decode(ids[:length], False)) < first_end:
            assert (cut.calls, cut.text) == ([], each.tokenizer.decode(ids[:length])), shown
        counts.append(len(cut.calls))
    assert counts == sorted(counts)


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "forecast", "arguments": {"city": "Ely"}',
        '{"name": "forecast", "arguments": {"days": NaN}}',
        '{"name": "forecast", "arguments": [1]}',
        '{"name": "forecast", "city": "Ely"}',
        '{"arguments": {}}',
        "[]",
        "forecast(city='Ely')",
        pytest.param("[" * 3000 + "]" * 3000, id="deep"),
    ],
)
def test_a_malformed_call_stays_text_and_the_next_is_read(qwen, body):
    broken = f"<tool_call>\n{body}\n</tool_call>"
    assert qwen.parse(f"{broken}\n{qwen.sample}") == Parsed("", broken, CALLS)


def test_a_call_with_an_open_value_stays_text_with_the_call_that_closes_it():
    model = family("qwen3.5", True)
    call = "<tool_call>\n<function=forecast>\n<parameter=city>\nEly\n</function>\n</tool_call>\n"
    closing = model.chat.calls.write_all([Call(*CALLS[0])])
    assert model.parse(call + model.sample) == Parsed("", call + closing, CALLS[1:])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen", '<tool_call>[{"arguments": {"city": "Ely"}, "name": "forecast"}]</tool_call>'),
        ("qwen", '<tool_call>{"name": "forecast", "arguments": "{\\"city\\": \\"Ely\\"}"}'),
        ("granite", '<tool_call>[\n  {"name": "forecast", "arguments": {"city": "Ely"}}\n]\n'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "forecast", "parameters": {"city": "Ely"}}'),
        ("mistral", '[TOOL_CALLS]forecast[CALL_ID]a1b2c3d4e[ARGS]{"city":"Ely"}'),
        ("mistral-json", '[TOOL_CALLS] [{"name": "forecast", "arguments": {"city": "Ely"}, "id": "a1b2c3d4e"}]'),
        ("gemma4", '<|tool_call>call:forecast{ <|"|>city<|"|>: <|"|>Ely<|"|> }<tool_call|>'),
    ],
)
def test_other_ways_in_which_models_write_a_call(name, answer):
    assert family(name, True).parse(answer) == Parsed("", "", [("forecast", {"city": "Ely"})])


@pytest.mark.parametrize("answer", ['{"name": "Ada", "parameters": {}}', '{"name": "clock", "age": 3}', '{"a": 1}\n'])
def test_llamas_json_answer_is_no_call(answer):
    assert family("llama3", True).parse(answer) == Parsed("", answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "    return 1\n", "    return 1\n"),
        ({"type": "string"}, "null", "null"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({"type": "integer"}, "many", "many"),
        ({}, '{"b": [1]}', {"b": [1]}),
    ],
)
def test_the_schema_tells_the_type_of_a_bare_value(schema, text, value):
    answer = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    tools = [tool("f", {"a": schema, "other": {"type": "string"}})]
    assert family("qwen3.5", True).parse(answer, tools=tools).calls == [("f", {"a": value})]


def test_no_calls_are_read_where_none_may_be_made(qwen):
    assert qwen.parse(qwen.sample, tool_choice="none") == Parsed("", qwen.sample, [])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(text=texts, value=values.filter(lambda value: not isinstance(value, str)))
def test_any_arguments_are_read_as_they_were_written(each, text, value):
    call = Call("f", {"text": text, "value": value})
    tools = [tool("f", {"text": {"type": "string"}, "value": {}})]
    assert each.parse(each.chat.calls.write_all([call]), tools=tools) == Parsed("", "", [call])


def damaged(model, draws):
    """The sample with reasoning before it, and with pieces dropped, repeated and put in."""
    thinking = model.chat.thinking
    ids = model.ids(f"{thinking.open}\nHm\n{thinking.close}\n\n" * draws.randrange(2) if thinking else "")
    ids += model.ids(draws.choice(["", "Well \n", " \n"]) + model.sample + draws.choice(["", "\n", " Done"]))
    for _ in range(draws.randrange(4)):
        start, source = draws.randrange(len(ids) + 1), draws.randrange(len(ids) + 1)
        noise = [
            [],
            ids[source : source + 9],
            model.ids(draws.choice([*AWKWARD, *model.tokens])),
            [draws.randrange(300)],
        ]
        ids[start : start + draws.randrange(4)] = draws.choice(noise)
    return ids


def test_however_a_damaged_stream_is_cut_the_result_is_the_same(each):
    draws, options = random.Random(0), parse_options({"tools": TOOLS}, Limits())
    markers, counts = each.chat.markers.ids.values(), set()
    for _ in range(150):
        ids, is_cut = damaged(each, draws), draws.random() < 0.3
        whole = each.parse(ids, is_cut=is_cut)
        assert each.parse(ids, cuts=draws.choices(range(len(ids)), k=9), is_cut=is_cut) == whole
        assert not SYMBOL.search(whole.text + whole.reasoning)
        counts.add(len(whole.calls))

        # The same text from another vocabulary: one token for each letter, or one for all between two markers.
        tokens = [
            (id_ if id_ in markers else -1, each.tokenizer.token_bytes[id_].decode(errors="replace")) for id_ in ids
        ]
        letters = [piece for id_, text in tokens for piece in ([(id_, text)] if id_ >= 0 else [(-1, c) for c in text])]
        runs = []
        for id_, text in tokens:
            runs += [(id_, runs.pop()[1] + text if runs and id_ == runs[-1][0] == -1 else text)]
        results = []
        for pieces in (letters, runs):
            parser = each.chat.parser(options, np.array([5]))
            parsed = gathered(parser.feed(pieces) + parser.finish("", is_cut), parser)
            results.append((parsed.reasoning, parsed.text, parsed.calls))
        assert results[0] == results[1]
    assert {0, len(each.calls)} <= counts
