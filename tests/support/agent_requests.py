"""Requests in the shapes that coding agents send, and readers that check the streams which answer them."""

import json
from itertools import groupby
from typing import Annotated

from openai.types.responses import ResponseStreamEvent
from pydantic import Field, TypeAdapter

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Łódź", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
"""Few answers fit it, so even a random model ends a forced call."""
WEATHER = {"name": "weather", "description": "The weather now.", "parameters": CITY}

_RESPONSE_EVENT = TypeAdapter(Annotated[ResponseStreamEvent, Field(discriminator="type")])


def codex_request(**changes):
    def message(role, *texts):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}

    shell = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
    return {
        "input": [
            message("developer", "You help with code."),
            message("developer", "Ask before you delete.", "There is no network."),
            message("user", "<environment_context>/src</environment_context>"),
            message("user", "Say hello."),
        ],
        "tools": [
            {"type": "function", "name": "shell", "description": "Runs it.", "parameters": shell, "strict": False},
            {
                "type": "namespace",
                "name": "sky",
                "description": "Outdoors.",
                "tools": [{"type": "function", **WEATHER}],
            },
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-thread",
        "client_metadata": {"turn": "1"},
    } | changes


def claude_code_request(stamp="1", **changes):
    cached = {"cache_control": {"type": "ephemeral"}}
    return {
        "max_tokens": 32000,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: stamp={stamp};"},
            {"type": "text", "text": "You help with code.", **cached},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Say hello.", **cached}]},
            {"role": "system", "content": "Ask before you delete."},
        ],
        "tools": [{"name": "weather", "description": "The weather now.", "input_schema": CITY, "defer_loading": True}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "someone"},
        "stream": True,
    } | changes


def named_events(reply):
    assert reply.status_code == 200, reply.text
    events = []
    for block in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def streamed_response(reply):
    """Checks a Responses stream against OpenAI's types and against itself, and returns its response."""
    events = named_events(reply)
    for event in events:
        # A response repeats its tools as they came, which the SDK's types are stricter about than the API.
        _RESPONSE_EVENT.validate_python(event | {"response": event.get("response", {}) | {"tools": []}})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, _, *middle, last = events
    response = last["response"]
    assert (created["type"], last["type"]) == ("response.created", f"response.{response['status']}")
    runs = [list(run) for _, run in groupby(middle, lambda event: event["output_index"])]
    for item, (added, *inner, done) in zip(response["output"], runs, strict=True):
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert done["item"] == item
        assert {added["item"]["id"], *(event["item_id"] for event in inner)} == {item["id"]}
        whole = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in inner) == whole
    return response


def streamed_message(reply):
    """Checks the order of a Messages stream, and returns the message that it builds."""
    start, *middle, ending, stop = named_events(reply)
    assert [event["type"] for event in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    content = []
    for index, run in groupby(middle, lambda event: event["index"]):
        opening, *deltas, closing = run
        assert (index, opening["type"], closing["type"]) == (len(content), "content_block_start", "content_block_stop")
        block = opening["content_block"]
        if block["type"] == "tool_use":
            block["input"] = json.loads("".join(event["delta"]["partial_json"] for event in deltas))
        else:
            assert {event["delta"]["type"] for event in deltas} == {f"{block['type']}_delta"}
            block[block["type"]] += "".join(event["delta"][block["type"]] for event in deltas)
        content.append(block)
    return start["message"] | ending["delta"] | {"content": content, "usage": ending["usage"]}
