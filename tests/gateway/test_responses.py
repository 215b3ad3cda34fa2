import json

import openai
import pytest

from draftline.gateway.protocols.responses.request import ResponsesRequest
from tests.support.agent_requests import WEATHER, codex_request, streamed_response
from tests.support.tiny_vision import data_url, image_file, picture


@pytest.fixture
def respond(api, model):
    def create(input="Tell me about the sea.", **options):
        return api.responses.create(
            **{"model": model, "input": input, "max_output_tokens": 12, "temperature": 0} | options
        )

    return create


def test_an_answer_about_an_image_is_that_of_chat_completions(respond, chat):
    url = data_url(image_file(picture(40, 40)))
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    expected = chat(messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}])

    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    response = respond([{"role": "user", "content": content}], instructions="Be brief.")

    assert response.output_text == expected.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 12)
    assert response.usage.input_tokens_details.cached_tokens > 0


def test_a_request_in_codexs_shape_streams_what_it_gets_whole(http, server):
    body = codex_request(max_output_tokens=12, temperature=0)

    streamed = streamed_response(http.post("/v1/responses", json=body))
    whole = http.post("/v1/responses", json=body | {"stream": False}).json()

    assert [item["content"] for item in streamed["output"]] == [item["content"] for item in whole["output"]] != []
    assert server.log.count("hosted tool 'web_search'") == 1


def test_a_call_in_a_namespace_comes_back_with_its_two_names(http):
    body = codex_request(tool_choice={"type": "function", "name": "weather", "namespace": "sky"})

    response = streamed_response(http.post("/v1/responses", json=body))

    (call,) = response["output"]
    assert response["status"] == "completed"
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "sky", "weather")
    assert list(json.loads(call["arguments"])) == ["city"]


def test_a_custom_tool_gets_plain_text(http, server):
    (quote,) = server.client.tokenize('"')
    body = codex_request(tools=[{"type": "custom", "name": "patch"}], tool_choice={"type": "custom", "name": "patch"})

    (call,) = streamed_response(http.post("/v1/responses", json=body | {"logit_bias": {quote: 100}}))["output"]

    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", "")


def test_the_items_of_one_answer_become_one_turn():
    items = [
        {"role": "user", "content": "Rain?"},
        {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "namespace": "sky", "name": "weather", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": "Dry"},
    ]

    _, turn, result = ResponsesRequest(input=items).chat_prompt["messages"]

    assert (turn["reasoning"], turn["content"]) == ("Hm.", [{"type": "text", "text": "Wait."}])
    assert [(call["id"], *call["function"].values()) for call in turn["tool_calls"]] == [
        ("a", "sky__weather", "{}"),
        ("b", "patch", {"input": "+x"}),
    ]
    assert result == {"role": "tool", "tool_call_id": "a", "content": "Dry"}


def test_a_text_format_guides_the_answer(respond):
    form = {"type": "json_schema", "name": "place", "schema": WEATHER["parameters"], "strict": True}

    assert list(json.loads(respond(text={"format": form}, max_output_tokens=200).output_text)) == ["city"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this parameter is not supported"),
        ({"background": True}, "background: this"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0: .*item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "content.0: .*input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]}, "a data URL"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "needs a name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no function tools"),
        ({"temperature": -1, "stream": True}, "temperature"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(respond, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        respond(**options)
