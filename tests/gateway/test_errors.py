import json
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from tests.support.gateway_server import API_KEY
from tests.support.server import wait_for
from tests.support.tiny_vision import image_file, picture, tiny

HEADERS = {"Authorization": f"Bearer {API_KEY}"}


@pytest.fixture
def connection(server):
    with closing(HTTPConnection("127.0.0.1", server.openai_port)) as connection:
        yield connection


def test_the_model_is_listed_and_no_other_is_served(api, chat, model):
    context = tiny("idefics3").model.config.get_text_config().max_position_embeddings
    assert [(entry.id, entry.max_model_len) for entry in api.models.list()] == [(model, context)]
    assert api.models.retrieve("idefics3").id == model
    with pytest.raises(openai.NotFoundError) as caught:
        chat(model="gpt-4o")
    assert caught.value.code == "model_not_found"


def test_only_the_health_check_works_without_the_key(api, connection):
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="another").models.list()
    posts = [
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/tokenize",
        "/detokenize",
    ]
    gets = [("GET", "/health", 200), ("GET", "/tokenizer_info", 401)]
    for method, path, status in gets + [("POST", path, 401) for path in posts]:
        connection.request(method, path)
        response = connection.getresponse()
        assert response.status == status, response.read()
        response.read()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": -1, "stream": True}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens: "),
        ({"max_tokens": 2**40}, "max_tokens"),
        ({"extra_body": {"priority": "high"}}, "priority: "),
        ({"extra_body": {"priority": 2**40}}, "priority must hold INT32"),
        ({"extra_body": {"cache_salt": ""}}, "cache_salt: "),
        ({"extra_body": {"cache_salt": "x" * 1025}}, "cache_salt must have at most 1024"),
        ({"n": 1000}, "limits.max_sequences"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"functions": [{"name": "f"}]}, "functions: this parameter is not supported"),
        ({"extra_body": {"truncate_prompt_tokens": 5}}, "truncate_prompt_tokens: this parameter is not supported"),
        ({"extra_body": {"structured_outputs": {"structural_tag": "{}"}}}, "structured_outputs.structural_tag: this"),
        ({"extra_body": {"structured_outputs": {}}}, "needs one of json"),
        ({"extra_body": {"guided_regex": "a", "guided_choice": ["b"]}}, "got guided_choice and guided_regex"),
        ({"extra_body": {"embedding_overlay": "pirate"}}, "overlay"),
        ({"extra_body": {"continue_final_message": True, "add_generation_prompt": True}}, "got both"),
        ({"tool_choice": "required"}, "no function tools"),
        ({"tools": [{"type": "function", "function": {}}]}, r"tools.0.\.function.name"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}}, "json_schema.type: this"),
        ({"logit_bias": {"99999": 1}}, "logit_bias_ids must be token ids"),
        ({"messages": [{"role": "user", "content": "Hi", "images": ["AAAA"]}]}, r"messages.0.\.images would be lost"),
        ({"messages": []}, "one or more messages"),
        ({"content": [{"type": "input_audio"}]}, "messages.0.content.0: .*input_audio"),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}, "image"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(chat, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        chat(**options)
    assert caught.value.type == "invalid_request_error"


def test_an_unknown_field_is_ignored_and_logged_once(chat, server):
    part = {"type": "text", "text": "Tell me about the sea.", "tint": "blue"}

    replies = [chat([part], extra_body={"mood\nof_the_day": "calm", "user": "me"}) for _ in range(2)]

    assert replies[0].choices == replies[1].choices == chat().choices
    assert [server.log.count(f"unknown field {name!r}") for name in ("mood\nof_the_day", "tint", "user")] == [1, 1, 0]


def test_an_image_cannot_be_a_file_of_the_server(chat, tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(image_file(picture(20, 20)))
    for url in (str(path), path.as_uri()):
        with pytest.raises(openai.BadRequestError, match="must be a data URL"):
            chat([{"type": "image_url", "image_url": {"url": url}}])


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/v1/completions", b"{", {}, 400, "Invalid JSON"),
        ("/v1/completions", b"[]", {}, 400, "object"),
        ("/v1/completions", b"{}", {}, 400, "prompt"),
        ("/v1/completions", b'\xef\xbb\xbf{"prompt": [[1], [-7]]}', {}, 400, "input_ids must lie"),
        pytest.param("/v1/completions", b'{"n": 0' + b" " * 2**17 + b"}", {}, 400, "n: ", id="a large body"),
        ("/v1/completions", b'{"prompt_embeds": "AAAA", "echo": true}', {}, 400, "echo"),
        ("/v1/completions", b'{"prompt": "a", "suffix": "b"}', {}, 400, "suffix: this"),
        ("/tokenize", b"{", {}, 400, "Invalid JSON"),
        ("/tokenize", b"{}", {}, 400, "prompt: "),
        ("/tokenize", b'{"prompt": "a", "model": "another"}', {}, 404, "another"),
        ("/detokenize", b'{"tokens": [99999]}', {}, 400, "input_ids"),
        ("/v1/completions", b"", {"Content-Length": str(2**30)}, 413, "limits.max_embedding_bytes"),
        ("/v1/embeddings", b"{}", {}, 404, "Not Found"),
    ],
)
def test_other_failures_have_the_same_shape(connection, path, body, headers, status, cause):
    connection.request("POST", path, body, HEADERS | headers)
    response = connection.getresponse()

    assert response.status == status
    assert cause in json.load(response)["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_cancels_the_request(server, connection, stream):
    def generated():
        return server.client.status()["generated_tokens"] - before

    before = server.client.status()["generated_tokens"]
    body = {"prompt": ["Go", "On"], "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body), HEADERS)
    wait_for(generated)

    connection.close()

    wait_for(lambda: (status := server.client.status())["requests"] == status["used_blocks"] == 0)
    assert generated() < 2000
