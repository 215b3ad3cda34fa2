"""Tools on chat completions. The model is random, so every call is forced."""

import json

from tests.support.agent_requests import WEATHER
from tests.support.tiny_vision import tiny

TOOLS = [{"type": "function", "function": WEATHER}]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}, "max_tokens": 200}


def test_a_call_is_the_same_whole_streamed_and_without_drafts(chat):
    (choice,) = chat(**FORCED).choices
    chunks = list(chat(stream=True, extra_body={"num_draft_tokens": 0}, **FORCED))

    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Łódź", "Oslo")
    (delta,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (delta.index, delta.type, delta.function.model_dump()) == (0, "function", call.function.model_dump())
    assert delta.id not in (None, call.id)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_a_call_that_is_cut_off_is_no_call(chat):
    (choice,) = chat(**FORCED | {"max_tokens": 20}).choices

    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_a_history_reaches_the_prompt_once_encoded(http):
    def prompt(*turns):
        body = {"messages": [{"role": "user", "content": "Rain?"}, *turns], "tools": TOOLS}
        return tiny("idefics3").processor.tokenizer.decode(http.post("/tokenize", json=body).json()["tokens"])

    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": "Łódź"})}}
    asked = {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "annotations": []}
    plain = {"role": "assistant", "content": "No."}

    text = prompt(asked, {"role": "tool", "tool_call_id": "a", "content": "Drizzle"})

    assert '{"city": "Łódź"}' in text and "Drizzle" in text
    assert prompt(plain | {"tool_calls": []}) == prompt(plain)
