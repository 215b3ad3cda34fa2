import base64
import json

import pytest

from draftline.gateway.protocols.messages.request import CountRequest
from tests.support.agent_requests import CITY, claude_code_request, streamed_message
from tests.support.tiny_vision import image_file, image_part, picture

QUESTION = {"role": "user", "content": "Tell me about the sea."}


@pytest.fixture
def post(http):
    def create(path="/v1/messages", **fields):
        return http.post(path, json={"messages": [QUESTION], "max_tokens": 12, "temperature": 0} | fields)

    return create


def test_an_answer_about_an_image_is_that_of_chat_completions_and_its_tokens_are_counted(post, chat):
    photo, text = image_file(picture(50, 40)), {"type": "text", "text": "What?"}
    expected = chat([image_part(photo), text])
    data = base64.b64encode(photo).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    messages = [{"role": "user", "content": [image, text]}]

    message = post(messages=messages).json()

    assert message["content"] == [{"type": "text", "text": expected.choices[0].message.content}]
    usage, counted = message["usage"], post("/v1/messages/count_tokens", messages=messages, max_tokens=None).json()
    assert (message["stop_reason"], usage["output_tokens"]) == ("max_tokens", 12)
    assert counted["input_tokens"] == expected.usage.prompt_tokens
    assert counted["input_tokens"] == usage["input_tokens"] + usage["cache_read_input_tokens"] > usage["input_tokens"]


def test_a_request_in_claude_codes_shape_gets_its_call_and_finds_its_prefix_again(post):
    forced = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}

    streamed = streamed_message(post("/v1/messages?beta=true", **claude_code_request("1", **forced)))
    whole = post(**claude_code_request("2", stream=False, **forced)).json()

    (call,), (again,) = streamed["content"], whole["content"]
    assert (streamed["stop_reason"], call["name"], list(call["input"])) == ("tool_use", "weather", ["city"])
    assert again | {"id": call["id"]} == call
    assert whole["usage"]["input_tokens"] <= 16 < whole["usage"]["cache_read_input_tokens"]


def test_a_stop_sequence_is_named_and_left_out(post):
    message = streamed_message(post(regex="one two three", stop_sequences=["two"], stream=True))

    assert message["content"] == [{"type": "text", "text": "one "}]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "two")


def test_a_last_turn_of_the_assistants_is_continued(post, chat):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    expected = chat(messages=messages, extra_body={"continue_final_message": True}).choices[0].message.content

    assert post(messages=messages).json()["content"][0]["text"] == expected


def test_an_output_format_guides_the_answer(post):
    message = post(output_config={"format": {"type": "json_schema", "schema": CITY}}, max_tokens=200).json()

    assert (message["stop_reason"], list(json.loads(message["content"][0]["text"]))) == ("end_turn", ["city"])


def test_blocks_become_turns():
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": None}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "No city"}], "is_error": True},
        {"type": "text", "text": "Oslo."},
    ]
    messages = [QUESTION, {"role": "assistant", "content": answer}, {"role": "user", "content": results}]

    _, turn, result, user = CountRequest(messages=messages).chat_prompt["messages"]

    assert (turn["reasoning"], turn["tool_calls"][0]["function"]["arguments"]) == ("Hm.", {"city": None})
    assert (result["tool_call_id"], [part["text"] for part in result["content"]]) == ("a", ["Error:", "No city"])
    assert user == {"role": "user", "content": [{"type": "text", "text": "Oslo."}]}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens: Field required"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "invalid_request_error", "mcp_servers: this parameter is not"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, 400, "invalid_request_error", "document"),
        ({"temperature": -1, "stream": True}, 400, "invalid_request_error", "temperature"),
        ({"model": "another"}, 404, "not_found_error", "another"),
    ],
)
def test_errors_have_anthropics_shape(post, fields, status, kind, cause):
    reply = post(**fields)

    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (status, "error", kind)
    assert cause in reply.json()["error"]["message"]
