"""Bodies of very many small values are refused before they are parsed, and large ordinary ones are not."""

import json
import random
import urllib.error
import urllib.request

import pytest
from pydantic import ValidationError

from draftline.config.limits import Limits
from draftline.gateway.body_budget import BodyBudget
from draftline.gateway.protocols.chat import ChatRequest
from draftline.gateway.protocols.completions import CompletionRequest
from draftline.gateway.protocols.messages.request import MessagesRequest
from draftline.gateway.protocols.responses.request import ResponsesRequest
from tests.support.gateway_server import API_KEY
from tests.support.tiny_vision import image_file, image_part, picture

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TURN = {"role": "user", "content": "Hi"}
HI = {"messages": [TURN], "max_tokens": 1}
LISTS = [[]] * 200_000
TOO_MANY_VALUES = "more than 393216 JSON values, which is 3 times limits.max_json_values"


def spent(body, part_size=2**16, **options):
    text, budget = json.dumps(body, **options).encode() + b" " * 8, BodyBudget(Limits())
    for start in range(0, len(text), part_size):
        budget.spend(text[start : start + part_size])
    return budget


def random_text(rng):
    return "".join(rng.choices(['"', "\\", ",", "[", "{", "\0", "é", '"prompt"', "x" * 20], k=rng.randrange(6)))


def random_json(rng, depth):
    """A value, and how many values it holds, with one for each empty container."""
    if not depth or rng.random() < 0.3:
        return rng.choice([random_text(rng), None, -1.5, 7]), 0
    items, counts = zip(*[random_json(rng, depth - 1) for _ in range(4)], strict=True)
    size = rng.randrange(5)
    keys = [f"{n}{random_text(rng)}" for n in range(size)]
    return rng.choice([items[:size], dict(zip(keys, items, strict=False))]), max(size, 1) + sum(counts[:size])


@pytest.mark.parametrize("part_size", [1, 2, 3, 7, 64, 2**16])
def test_the_count_is_the_same_wherever_the_parts_are_cut(part_size):
    rng = random.Random(part_size)
    for _ in range(60):
        (before, count_before), (after, count_after) = random_json(rng, 3), random_json(rng, 3)
        rows, width = rng.randint(1, 3), rng.randint(1, 9)
        body = {"a": before, rng.choice(["prompt", "tokens"]): [[5] * width] * rows, "b": after}
        budget = spent(body, part_size, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        assert (budget.ids, budget.values) == (rows * width, count_before + count_after + rows + 3)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param({"prompt": [[151_643] * 30_000] * 128}, id="a full batch of long prompts"),
        pytest.param({"logit_bias": dict.fromkeys(range(262_144), -100)}, id="a bias for a whole vocabulary"),
        pytest.param({"messages": [{"role": "tool", "content": json.dumps([{"a": []}] * 300_000)}]}, id="JSON as text"),
    ],
)
def test_large_real_bodies_are_within_the_budget(body):
    assert spent(body).refusal() is None


def test_ids_and_digits_are_bounded_too():
    assert "limits.max_token_ids (4194304)" in str(spent({"prompt": [[1] * 2**15] * 129}).refusal())
    assert spent({"prompt": [10**3200]}).values == 2 + 100


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest, MessagesRequest, ResponsesRequest])
def test_every_list_stops_at_its_first_bad_item(kind):
    def unguarded(node):
        if isinstance(node, dict):
            is_checked = node.get("type") == "list" or (
                node.get("type") == "dict" and node["values_schema"]["type"] != "any"
            )
            if (is_checked and not node.get("fail_fast")) or node.get("extra_fields_behavior") == "forbid":
                yield node
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ():
            yield from unguarded(child)

    assert not list(unguarded(kind.__pydantic_core_schema__))
    with pytest.raises(ValidationError) as caught:
        kind.model_validate_json(json.dumps({"stop": [1] * 100, "logit_bias": dict.fromkeys(range(100))}))
    assert caught.value.error_count() < 10


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, HI | {"tools": [{"function": {"name": "f", "parameters": {"enum": LISTS}}}]}, 413, TOO_MANY_VALUES),
        (COMPLETIONS, {"prompt": "Hi", "guided_json": {"enum": LISTS}}, 413, TOO_MANY_VALUES),
        (COMPLETIONS, {"prompt": LISTS * 2}, 413, TOO_MANY_VALUES),
        ("/v1/messages", HI | {"unknown": LISTS}, 413, TOO_MANY_VALUES),
        ("/detokenize", {"tokens": [1], "unknown": [1] * 400_000}, 413, TOO_MANY_VALUES),
        (CHAT, {"messages": [{}] * 8193}, 400, "messages has 8193 entries, above limits.max_messages (8192)"),
        ("/tokenize", {"messages": [{}] * 8193}, 400, "limits.max_messages"),
        ("/v1/messages/count_tokens", {"messages": [{}] * 8193}, 400, "limits.max_messages"),
        ("/v1/responses", {"input": [{}] * 8193}, 400, "input has 8193 entries"),
        ("/v1/messages", HI | {"tools": [{}] * 2049}, 400, "tools may hold 1024 tools, got at least 2049"),
        ("/v1/responses", {"input": "Hi", "tools": [{"tools": [{}] * 2048}]}, 400, "got at least 2049"),
    ],
    ids=lambda value: value if str(value).startswith("/") else "",
)
def test_the_refusal_names_the_limit(http, path, body, status, cause):
    response = http.post(path, json=body)
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_a_client_that_sends_all_before_it_reads_sees_the_reason(server):
    url, body = f"http://127.0.0.1:{server.openai_port}{CHAT}", b'{"a": [' + b"[]," * 1_800_000 + b"[]]}"
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(urllib.request.Request(url, body, {"x-api-key": API_KEY}))
    with caught.value as response:
        assert TOO_MANY_VALUES in json.load(response)["error"]["message"]


def test_many_ids_and_a_large_picture_pass(http, chat):
    ids = http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][-1:]
    assert http.post("/detokenize", json={"tokens": ids * 400_000}).json()["prompt"].count("a") == 400_000
    photo = image_file(picture(300, 300))
    assert len(photo) > 2**16
    assert chat([image_part(photo)], max_tokens=1).usage.completion_tokens == 1
