"""What each served case sends, and what it measures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftline.bench.http_load import Load, Request
from draftline.bench.measures import (
    Replies,
    decoding,
    first_token,
    first_token_ms,
    gaps,
    throughput,
    worst_first_token,
)
from scripts.benchmarks import adapters
from scripts.benchmarks.method import Figures
from scripts.benchmarks.served import long_prompts
from scripts.benchmarks.served.workload import Workload

MakeLoad = Callable[[Workload], Load]

_TOP_P: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
_FIELDS = ["title", "summary", "detail"]
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 120} for name in _FIELDS},
    "required": _FIELDS,
    "additionalProperties": False,
}
_CONTROLS: dict[str, dict[str, Any]] = {
    "log-probabilities": {"logprobs": True, "top_logprobs": 5},
    "penalty": {"frequency_penalty": 0.5},
    "schema": {
        "suffix": " Answer in JSON, with a title, a summary and a detail.",
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}},
    },
}
_TOOL = {"name": "answer", "description": "Gives the user the answer.", "parameters": _SCHEMA}
_FORCED_CALL: dict[str, Any] = {
    "tools": [{"type": "function", "function": _TOOL}],
    "tool_choice": {"type": "function", "function": {"name": _TOOL["name"]}},
}
_FIRST_CHATS: dict[str, dict[str, Any]] = {"sampled": {"temperature": 1}, "top-p": _TOP_P, **_CONTROLS}


@dataclass(frozen=True)
class Case:
    name: str
    """For `--cases`."""
    group: str
    """The servers that it runs on."""
    loads: Mapping[str, MakeLoad]
    """By title. Two are timed in turn, and the second's speeds are also given over the first's."""
    measures: Sequence[Callable[[Replies], Figures]] = (throughput,)
    is_default: bool = True
    is_for_vllm: bool = True
    is_cold: bool = False
    """Runs once, with no warm-up."""
    reads_counters: bool = False
    reads_memory: bool = False
    """After each load. Freed memory stays with its process, so the loads run once, the smallest first."""
    derive: Callable[[Figures], Figures] | None = None
    """Further figures from those of all loads."""
    same_requests_as: str | None = None
    """A case on other servers, whose answers this one must repeat."""


def _ids(clients: int, requests: int, length: int, tokens: int, **options: Any) -> MakeLoad:
    return lambda w: Load(w.random_ids(w.count(requests, clients), length, tokens, **options), w.scaled(clients))


def _over_adapters(w: Workload) -> Load:
    return Load(w.over_models(adapters.NAMES, w.count(96, 32), 512, 256), w.scaled(32))


def _chats(clients: int, requests: int, **options: Any) -> MakeLoad:
    return lambda w: Load(w.chats(w.count(requests, clients), **options), w.scaled(clients))


def _photos(clients: int, requests: int) -> MakeLoad:
    return lambda w: Load(w.photos(w.count(requests, clients)), w.scaled(clients))


def _open_chats(w: Workload) -> Load:
    return Load(w.open_chats(w.scaled(32)), w.scaled(32), leave_after=1)


def _beside(*bystanders: dict[str, Any]) -> MakeLoad:
    def make(w: Workload) -> Load:
        lists = [w.chats(w.scaled(48), **options) for options in bystanders]
        return Load(w.chats(w.count(200, 29)), w.scaled(29), bystanders=lists)

    return make


def _one_of_each_kind(w: Workload) -> Load:
    chats: list[Request] = [w.chats(1, **options)[0] for options in _FIRST_CHATS.values()]
    return Load([*chats, *w.photos(1), w.embeddings(64, 64)], clients=1)


def _first_token_of_each_kind(replies: Replies) -> Figures:
    kinds = zip([*_FIRST_CHATS, "photo", "prompt_embeds"], replies, strict=True)
    return {f"{kind}, first token, ms": first_token_ms(reply) for kind, reply in kinds}


def _all_first_tokens(replies: Replies) -> Figures:
    start = min(reply.sent for reply in replies)
    return {"all first tokens, ms": 1000 * (max(reply.arrivals[0] for reply in replies) - start)}


def _standard_photos(w: Workload) -> Load:
    return Load(w.photos(w.count(5, 1), tokens=1, size=(640, 480)), clients=1)


_ALONE = throughput, decoding, first_token
_CROWD = _ids(128, 384, 512, 256)

CASES = (
    Case("8b-1", "large", {"1 client": _ids(1, 3, 512, 256)}, _ALONE),
    Case("8b-32", "large", {"32 clients": _ids(32, 96, 1024, 256)}),
    Case("8b-top-p", "large", {"32 clients with top-p": _ids(32, 96, 1024, 256, **_TOP_P)}),
    Case("8b-128", "large", {"128 clients": _CROWD}, reads_counters=True),
    Case("8b-prompts", "large", {"32 prompts of 512": _ids(32, 32, 512, 1)}, (_all_first_tokens,)),
    Case("8b-long", "large", {"30,000 tokens": _ids(1, 2, 30000, 128)}, (first_token, decoding), is_default=False),
    Case("8b-long-8", "large", {"8 clients of 8,000 tokens": _ids(8, 16, 8000, 256)}, is_default=False),
    Case("8b-8000", "large", {"8,000 tokens": _ids(1, 3, 8000, 1)}, (first_token,), is_default=False),
    Case("open-chats", "large", {"32 open-ended chats": _open_chats}, (worst_first_token,)),
    Case(
        "8b-wide",
        "wide",
        {"8 clients of 30,000 tokens": _ids(8, 8, 30000, 512)},
        (throughput, long_prompts.while_all_decode),
        is_default=False,
        is_for_vllm=False,
    ),
    Case(
        "8b-drafts",
        "drafts",
        {"3 drafts after 512 tokens": long_prompts.plain_then_drafts(512, drafts=3)},
        (long_prompts.round_costs,),
        is_default=False,
        is_for_vllm=False,
    ),
    Case(
        "8b-lora",
        "lora",
        {"32 clients of the base": _ids(32, 96, 512, 256), "32 clients over 8 adapters": _over_adapters},
        (throughput, decoding),
        is_default=False,
        is_for_vllm=False,
    ),
    Case("half-pool", "half", {"128 clients": _CROWD}, reads_counters=True, same_requests_as="8b-128"),
    Case(
        "lengths",
        "long",
        {title: long_prompts.plain_then_drafts(length) for title, length in long_prompts.LENGTHS.items()},
        (long_prompts.round_costs,),
        is_default=False,
        is_for_vllm=False,
        reads_memory=True,
        derive=long_prompts.growth,
    ),
    Case("8b-longest", "long", {"120,000 tokens": _ids(1, 1, 120000, 64)}, (first_token, decoding), is_default=False),
    Case(
        "beside-long",
        "long",
        {"60,000 tokens beside 8 streams": long_prompts.streams_and_newcomers},
        (long_prompts.while_it_is_read,),
        is_default=False,
    ),
    # Before any other case of its group, which would warm the server.
    Case(
        "first",
        "small",
        {"First of its kind": _one_of_each_kind},
        (_first_token_of_each_kind, gaps),
        is_for_vllm=False,
        is_cold=True,
    ),
    Case("plain-1", "small", {"Plain, 1 client": _ids(1, 3, 512, 256, num_draft_tokens=0)}, (decoding,)),
    Case("text-1", "small", {"Text, 1 client": _chats(1, 16)}, _ALONE),
    Case("text-32", "small", {"Text, 32 clients": _chats(32, 200)}, (throughput, first_token)),
    Case(
        "speculation",
        "small",
        {"32 clients without drafts": _chats(32, 200, num_draft_tokens=0), "32 clients with drafts": _chats(32, 200)},
        is_for_vllm=False,
    ),
    Case("schema", "small", {"JSON schema, 1 client": _chats(1, 8, **_CONTROLS["schema"])}, _ALONE),
    Case(
        "tool",
        "small",
        {"Free text": _chats(1, 8), "Forced tool call": _chats(1, 8, **_FORCED_CALL)},
        _ALONE,
        is_for_vllm=False,
    ),
    Case(
        "controls",
        "small",
        {"29 clients beside 3 alike": _beside({}, {}, {}), "29 beside 3 with controls": _beside(*_CONTROLS.values())},
    ),
    Case("gaps", "small", {"Text, 128 clients": _chats(128, 480)}, (throughput, gaps), reads_counters=True),
    Case("photo", "small", {"A 640x480 photo": _standard_photos}, (first_token,)),
    Case("photos-1", "small", {"Photos, 1 client": _photos(1, 6)}, _ALONE),
    Case("photos-16", "small", {"Photos, 16 clients": _photos(16, 32)}),
)
