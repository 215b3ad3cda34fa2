"""Reads a batch entry's tools and template options."""

import json
from typing import Any

from draftline.chat.json_values import JsonBudget
from draftline.chat.options import NO_OPTIONS, ChatOptions, parse_options
from draftline.config.limits import Limits
from draftline.errors import InvalidRequest
from draftline.serving.protocol.entries import Entry
from draftline_client.tensors import CHAT

_NAMES = frozenset(tensor.name for tensor in CHAT)
_FOR_THE_ANSWER = frozenset({"tools", "tool_choice", "parallel_tool_calls", "thinking_budget"})
_OPTION_NAMES = {"thinking_budget": "thinking_token_budget"}


def chat_tensors(entry: Entry) -> Entry:
    return Entry({name: entry[name] for name in _NAMES.intersection(entry)})


def chat_options(entry: Entry, limits: Limits) -> ChatOptions:
    if not (names := sorted(_NAMES.intersection(entry))):
        return NO_OPTIONS
    if "messages" not in entry and not entry.scalar("from_messages"):
        # Ids and rows may be a chat that was rendered earlier. Raw text would never show the model its tools.
        usable = {"thinking_budget"} if "text_input" in entry else _FOR_THE_ANSWER
        if idle := [name for name in names if name not in usable]:
            raise InvalidRequest(f"{idle[0]} must come with messages, got none")
    given = {_OPTION_NAMES.get(name, name): _value(entry, name, limits) for name in names}
    return parse_options(given, limits)


def read_json(text: str, name: str, limits: Limits) -> Any:
    JsonBudget(limits).check_text(text, name)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} must be JSON: {error}") from error


def _value(entry: Entry, name: str, limits: Limits) -> Any:
    """Empty strings pad a batch, and count as absent."""
    if not isinstance(value := entry.scalar(name), bytes):
        return value
    text = entry.bounded_text(name, limits)
    is_json = name in ("tools", "chat_template_kwargs") or (name == "tool_choice" and text.lstrip().startswith("{"))
    return read_json(text, name, limits) if text and is_json else text or None
