import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.chat.formats.base import Call
from draftline.chat.formats.known import find_format
from draftline.chat.template import ChatTemplate
from draftline.errors import InvalidRequest, SetupError
from tests.chat.families import SAMPLES, TOOLS, Family, family, tool
from tests.support.tiny_tokenizers import CHATML

NATIVE = r"""
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('The system turn must be the first') }}{% endif %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- '<tool_response>' + m.name + ': ' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
    {%- if 'tool_calls' in m %}
        {%- for call in m.tool_calls %}
            {{- '\n' if m.content or not loop.first }}
            {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
        {%- else %}{{ raise_exception('No calls') }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + note | default('') }}
    {{- '<think>\n\n</think>\n\n' if enable_thinking is false }}
{%- endif %}
"""
QUESTION = [{"role": "user", "content": "Rain?"}]


@pytest.fixture(scope="module")
def native():
    return Family("qwen", template=NATIVE, tool_format="auto")


def called(calls, **more):
    """The turns that a client adds for an answer."""
    made = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Dry"} for call in made]
    return [{"role": "assistant", "content": None, "tool_calls": made, **more}, *results]


def shown(model, messages, **options):
    return model.tokenizer.decode(model.prompt(messages, **options), False)


def test_tools_and_arguments_give_the_ids_of_transformers(native):
    def expected(**arguments):
        return native.reference.apply_chat_template(QUESTION, add_generation_prompt=True, **arguments)["input_ids"]

    off = {"enable_thinking": False}
    assert native.prompt(QUESTION, tools=TOOLS) == expected(tools=TOOLS) != expected()
    assert native.prompt(QUESTION, chat_template_kwargs=off) == expected(**off) != expected()
    assert native.prompt(QUESTION, reasoning_effort="none") == expected(**off)
    assert native.prompt(QUESTION, reasoning_effort="high", chat_template_kwargs=off) == expected(**off)
    assert native.prompt(QUESTION, reasoning_effort="high") == expected()


def test_the_last_turn_can_be_continued_or_closed(native):
    chat = [*QUESTION, {"role": "assistant", "content": "Red, orange,"}]
    assert shown(native, chat, continue_final_message=True).endswith("assistant\nRed, orange,")
    assert shown(native, chat, add_generation_prompt=False).endswith("Red, orange,<|im_end|>\n")


def test_the_template_gets_arguments_as_an_object_and_no_empty_calls(native):
    text = shown(native, [*QUESTION, *called([("forecast", {"city": "Łódź"})])])
    assert '{"name": "forecast", "arguments": {"city": "Łódź"}}' in text
    assert "<tool_response>forecast: Dry" in text
    plain = {"role": "assistant", "content": "No"}
    assert native.prompt([*QUESTION, plain | {"tool_calls": []}]) == native.prompt([*QUESTION, plain])


def test_system_turns_are_merged_only_for_a_template_that_needs_it(native, qwen):
    chat = [
        {"role": "developer", "content": "A"},
        *QUESTION,
        {"role": "system", "content": [{"type": "text", "text": "B"}]},
    ]
    assert native.prompt(chat) == native.prompt([{"role": "system", "content": "A\n\nB"}, *QUESTION])
    assert shown(qwen, chat).startswith(
        "<|im_start|>system\nA<|im_end|>\n<|im_start|>user\nRain?<|im_end|>\n<|im_start|>system\nB"
    )


def test_a_template_without_tools_has_them_described(each):
    text = shown(each, [{"role": "system", "content": "Be brief."}, *QUESTION, *called(each.calls)], tools=TOOLS)
    system, _, answer, results, _ = text.split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert all(json.dumps(listed["function"]) in system for listed in TOOLS)
    assert answer == f"<|im_start|>assistant\n{each.sample}"
    assert results == "<|im_start|>user" + "\n<tool_response>\nDry\n</tool_response>" * len(each.calls)


def test_an_answer_sent_back_renders_to_the_ids_that_were_generated(each):
    prompt = each.prompt(QUESTION, tools=TOOLS)
    answer = each.ids(each.sample if each.name == "llama3" else f"One moment.{each.chat.calls.lead}{each.sample}")
    parsed = each.parse(answer, prompt)
    again = each.prompt([*QUESTION, *called(parsed.calls, content=parsed.text)], tools=TOOLS)
    assert again[: len(prompt + answer)] == prompt + answer


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", None])
def test_so_does_one_with_reasoning_parsed_or_not(native, field):
    prompt, words = native.prompt(QUESTION, tools=TOOLS), "<think>\nAsk.\n</think>\n\nOne moment."
    answer = native.ids(f"{words}\n{native.sample}")
    parsed = native.parse(answer, prompt)
    turn = {"content": parsed.text, field: parsed.reasoning} if field else {"content": words}
    again = native.prompt([*QUESTION, *called(parsed.calls, **turn)], tools=TOOLS)
    assert again[: len(prompt + answer)] == prompt + answer


def structure(model, text):
    """The added tokens of a prompt that has the text in every place that a client fills."""
    chat = [{"role": "system", "content": text}, {"role": "user", "content": [{"type": "text", "text": text}] * 2}]
    chat += called([("f", {f"k|{text}": text})], content=f"x{text}", reasoning=f"x{text}")
    chat[-1]["content"] = text
    tools = [tool("f", {text: {"description": text}})]
    ids = model.prompt(chat, tools=tools, chat_template_kwargs={"note": text})
    added = model.reference.added_tokens_decoder
    return [id_ for id_ in ids if id_ in added]


@pytest.mark.parametrize("name", ["native", "granite", "gemma4", "glm4.7", "deepseek-v3.2"])
@settings(derandomize=True, deadline=None, max_examples=25)
@given(data=st.data())
def test_what_a_client_sends_opens_no_turn_call_or_reasoning(native, name, data):
    model = native if name == "native" else family(name, True)
    tokens = ["<|im_start|>", "<|im_end|>", *model.tokens]
    pieces = [*tokens, *(token[:3] for token in tokens), *(token[3:] for token in tokens), "\n"]
    text = data.draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=4).map("".join))
    assert structure(model, text) == structure(model, "x")


@pytest.mark.parametrize("name", SAMPLES)
def test_the_format_is_told_from_how_the_template_writes_a_call(name):
    written = family(name, True).chat.calls.write_all([Call("@name@", {"@key@": "@value@"})])
    call = "{% set f = m.tool_calls[0].function %}{% set key, value = (f.arguments.items() | list)[0] %}" + (
        f"{{{{ {json.dumps(written, ensure_ascii=False)}"
        " | replace('@name@', f.name) | replace('@key@', key) | replace('@value@', value) }}"
    )
    source = "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}" + call + "{% endif %}{% endfor %}"
    assert find_format(ChatTemplate(source, {})) == name


def test_a_template_that_only_tells_the_model_its_marker_is_known_by_that():
    model = Family(
        "granite", template="{{ tools | tojson }} Begin calls with <|tool_call|>." + CHATML, tool_format="auto"
    )
    assert model.chat.format_name == "granite"
    assert f"{model.sample}<|im_end|>\n<|im_start|>tool\nDry" in shown(model, [*QUESTION, *called(model.calls)])


def test_granite_3_1_is_known_by_its_tools_turn():
    source = "<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }} Begin calls with <|tool_call|>." + CHATML
    assert find_format(ChatTemplate(source, {})) == "granite3.1"


def test_an_unknown_format_refuses_tools_but_not_chats():
    model = Family("qwen", template="{{ tools | tojson }}" + CHATML, tool_format="auto")
    assert "Rain?" in shown(model, QUESTION)
    with pytest.raises(InvalidRequest, match="no known format; set tool_format"):
        model.prompt(QUESTION, tools=TOOLS)
    with pytest.raises(SetupError, match=r"tool_format must be auto or one of .*llama3"):
        Family("qwen", tool_format="hermes2")


def test_mistrals_template_gets_ids_of_nine_letters():
    source = (
        "{% for m in messages %}{{ m.content }}"
        "({{ m.tool_call_id }}{{ m.tool_calls | default([]) | tojson }}){% endfor %}"
    )
    text = shown(Family("mistral-json", template=source), [*QUESTION, *called([("clock", {})])])
    id_ = text.partition("Dry(")[2].partition("[")[0]
    assert (len(id_), id_.isalnum(), text.count(id_)) == (9, True, 2)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tools": {}}, "tools must be a JSON list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be"),
        ({"tools": [tool('a"b', {})]}, r"tools\[0\]\.function\.name must be"),
        ({"tools": [tool("f", {}, strict="yes")]}, "strict must be true or false"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "must have the type object"),
        ({"tools": TOOLS * 2}, r"tools\[2\] repeats the name forecast"),
        ({"tools": TOOLS * 513}, "may hold 1024 tools"),
        ({"tools": json.loads("[" * 40 + "]" * 40)}, "tools is nested deeper than"),
        ({"tool_choice": "required"}, "required needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, '"f", which is not in tools'),
        ({"thinking_token_budget": -1}, "0 or more"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "got both"),
        ({"chat_template_kwargs": []}, "must be a JSON object"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"chat_template_kwargs": {"eos_token": ""}}, "cannot set eos_token"),
    ],
)
def test_bad_options_are_named(native, options, error):
    with pytest.raises(InvalidRequest, match=error):
        native.prompt(QUESTION, **options)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"tool_calls": "look"}, "tool_calls must be a list"),
        ({"tool_calls": ["look"]}, r"tool_calls\[0\] must be"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]}, "arguments must be a JSON object"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "[" * 9999}}]}, "arguments must be a JSON object"),
        ({"tool_calls": [{"function": {"arguments": "{}"}}]}, r"function\.name must be"),
        ({"reasoning": ["Hm"]}, "reasoning must be a string"),
    ],
)
def test_bad_history_is_named(native, fields, error):
    with pytest.raises(InvalidRequest, match=rf"messages\[1\].*{error}"):
        native.prompt([*QUESTION, {"role": "assistant", "content": None, **fields}])
