"""A model that reasons, has a BOS and has sampling defaults, and the gateway's settings."""

import json
import shutil
from contextlib import ExitStack, asynccontextmanager

import pytest
from starlette.testclient import TestClient

from draftline.config import Settings
from draftline.gateway.app import create_app
from draftline.gateway.health import Health
from draftline_client import AsyncClient
from tests.support.agent_requests import streamed_message, streamed_response
from tests.support.server import Server
from tests.support.tiny_tokenizers import CHATML, sentencepiece_tokenizer
from tests.support.tiny_vision import tiny

pytestmark = pytest.mark.slow

TEMPLATE = CHATML + (
    "{% if reasoning_effort is defined %}Effort: {{ reasoning_effort }}. {% endif %}"
    "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
)
METHODS = "OPTIONS", "POST"
MESSAGES = [{"role": "user", "content": "Why?"}]
CHAT = {"messages": MESSAGES, "max_tokens": 12}


def tokenizer():
    made = sentencepiece_tokenizer(chat_template=TEMPLATE)
    made.add_tokens(["<think>", "</think>"])
    return made


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    shutil.copytree(tiny("sentencepiece").folder, folder, dirs_exist_ok=True)
    tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    with Server(folder, openai=True, colocate=True) as server:
        yield server


@pytest.fixture
def gateway_with(server):
    """Another gateway before the same server, in this process."""

    def start(**settings):
        client = AsyncClient(server.url)
        app = create_app(client, Settings(server=settings), "", Health(client), lambda _: _without_state(client))
        return stack.enter_context(TestClient(app))

    with ExitStack() as stack:
        yield start


@asynccontextmanager
async def _without_state(client):
    async with client:
        yield


def message(http, **fields):
    reply = http.post("/v1/chat/completions", json=CHAT | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]


def test_every_route_gives_the_same_reasoning_and_then_the_answer(http):
    shared = {"regex": "Yes", "max_tokens": 60, "temperature": 0}
    expected = message(http, thinking_token_budget=5, **shared)

    thinking = {"type": "enabled", "budget_tokens": 5}
    blocks = streamed_message(http.post("/v1/messages", json=CHAT | shared | {"thinking": thinking, "stream": True}))
    body = {"input": "Why?", "thinking_token_budget": 5, "stream": True} | shared
    response = streamed_response(http.post("/v1/responses", json=body))

    reasoning = expected["reasoning"]
    assert reasoning and expected["content"] == "Yes"
    assert blocks["content"] == [
        {"type": "thinking", "thinking": reasoning, "signature": ""},
        {"type": "text", "text": "Yes"},
    ]
    items = [(item["type"], item["content"][0]["text"]) for item in response["output"]]
    assert items == [("reasoning", reasoning), ("message", "Yes")]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] >= 5


def test_chat_completions_take_the_reasoning_out_on_request_or_by_setting(http, gateway_with):
    unparsed = message(http, temperature=0)

    parsed = message(http, temperature=0, include_reasoning=True)

    assert "reasoning" not in unparsed
    assert (parsed["content"], parsed["reasoning"].strip()) == ("", unparsed["content"].strip())
    assert message(gateway_with(parse_reasoning=True), temperature=0) == parsed
    assert message(http, temperature=0, include_reasoning=False) == {"role": "assistant", "content": ""}


def test_messages_think_only_on_request(http):
    assert [block["type"] for block in http.post("/v1/messages", json=CHAT).json()["content"]] == ["text"]


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
    ],
)
def test_variables_reach_the_template(http, fields, variables):
    options = {"add_generation_prompt": True, "return_dict": False}
    expected = tokenizer().apply_chat_template(MESSAGES, **options, **variables)

    assert http.post("/tokenize", json={"messages": MESSAGES} | fields).json()["tokens"] == expected


def test_the_checkpoints_defaults_hold_on_the_new_routes_and_by_setting(http, server, gateway_with):
    def response(**fields):
        reply = http.post("/v1/responses", json={"input": "Why?", "max_output_tokens": 12} | fields)
        return reply.json()["output"][0]["content"]

    def anthropic(**fields):
        return http.post("/v1/messages", json=CHAT | fields).json()["content"]

    assert response() == response(temperature=0) != response(top_k=-1, seed=1)
    assert anthropic() == anthropic(temperature=0)
    assert message(gateway_with(generation_defaults=True)) == message(http, temperature=0) != message(http, seed=1)
    assert "server.generation_defaults" in server.log


def test_a_prompt_has_one_bos_unless_it_asks_for_none(http):
    def bos_count(prompt, **fields):
        body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0} | fields
        return http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["tokens"].count("<s>")

    assert [bos_count("to be"), bos_count("<s>to be"), bos_count("to be", add_special_tokens=False)] == [1, 1, 0]


def test_offsets_pass_over_the_bos_and_the_first_space(http):
    body = {"prompt": "the ferry", "echo": True, "logprobs": 0, "max_tokens": 0}

    scores = http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]

    assert scores["text_offset"][:3] == [0, 0, len("the")]


def test_browsers_may_call_from_the_listed_origins_only(http, gateway_with):
    def allowed(gateway, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        replies = [gateway.request(method, "/v1/responses", headers={"Origin": origin, **asked}) for method in METHODS]
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    listed = gateway_with(cors_origins=["https://app.example"])

    assert allowed(listed, "https://app.example") == ["https://app.example"] * 2
    assert allowed(listed, "https://other.example") == allowed(http, "https://app.example") == [None] * 2
