"""Parses and checks JSON chat messages."""

import json
from typing import Any

from draftline.chat.json_values import JsonBudget, short, to_json
from draftline.chat.options import tool_name
from draftline.chat.template import Message
from draftline.config.limits import Limits
from draftline.errors import InvalidRequest

# Templates splice the role into control tokens, so it cannot be free text.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Templates test whether these are there, so an empty one is left out.
_TURN_FIELDS = ("tool_calls", "tool_call_id", "reasoning", "reasoning_content")


def parse_messages(text: str, image_count: int, limits: Limits) -> list[Message]:
    """Images that no part asks for go before the last user turn's text."""
    budget = JsonBudget(limits)
    budget.check_text(text, "messages")
    try:
        parsed = json.loads(text.removeprefix("\ufeff"))
    except RecursionError as error:
        raise budget.too_deep("messages") from error
    except ValueError as error:
        raise InvalidRequest(f"messages must be a JSON list of chat messages, got invalid JSON: {error}") from error
    budget.spend(parsed, "messages")
    if not isinstance(parsed, list) or not parsed:
        raise InvalidRequest(f"messages must be a JSON list of one or more messages, got {short(parsed)}")
    if len(parsed) > limits.max_messages:
        raise InvalidRequest(f"messages has {len(parsed)} turns, above limits.max_messages ({limits.max_messages})")
    messages = [_message(message, f"messages[{index}]", budget) for index, message in enumerate(parsed)]
    image_parts = sum(part["type"] == "image" for message in messages for part in parts(message))
    if image_count and not image_parts:
        _add_images(messages, image_count)
    elif image_count and image_parts != image_count:
        raise InvalidRequest(f"messages has {image_parts} image parts, but {image_count} images came")
    return messages


def user_turn(text: str, image_count: int) -> list[Message]:
    messages: list[Message] = [{"role": "user", "content": text}]
    _add_images(messages, image_count)
    return messages


def _add_images(messages: list[Message], count: int) -> None:
    last = next((message for message in reversed(messages) if message["role"] == "user"), None)
    if last is None:
        raise InvalidRequest(f"messages needs a user turn to hold the {count} images, got none")
    last["content"] = [{"type": "image"}] * count + parts(last)


def parts(message: Message) -> list[Message]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _message(message: Any, name: str, budget: JsonBudget) -> Message:
    if not isinstance(message, dict):
        raise InvalidRequest(f"{name} must be an object with role and content, got {short(message)}")
    if message.get("role") not in _ROLES:
        raise InvalidRequest(f"{name}.role must be one of {', '.join(_ROLES)}, got {short(message.get('role'))}")
    content = message.get("content")
    if isinstance(content, list):
        content = [_part(part, f"{name}.content[{index}]") for index, part in enumerate(content)]
    elif not isinstance(content, str) and not (content is None and message["role"] == "assistant"):
        raise InvalidRequest(f"{name}.content must be a string or a list of parts, got {short(content)}")
    checked = {key: value for key, value in message.items() if key not in _TURN_FIELDS} | {"content": content or ""}
    for field in ("tool_call_id", "reasoning_content", "reasoning"):
        if not isinstance(message.get(field), str | None):
            raise InvalidRequest(f"{name}.{field} must be a string, got {short(message[field])}")
    if message.get("tool_call_id") is not None:
        checked["tool_call_id"] = message["tool_call_id"]
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        checked |= {"reasoning": reasoning, "reasoning_content": reasoning}  # Templates read one or the other.
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list) or message["role"] != "assistant":
            raise InvalidRequest(f"{name}.tool_calls must be a list in an assistant turn, got {short(calls)}")
        checked["tool_calls"] = [_call(call, f"{name}.tool_calls[{n}]", budget) for n, call in enumerate(calls)]
    return checked


def _call(call: Any, name: str, budget: JsonBudget) -> Message:
    """Clients send the arguments as JSON text, and templates want an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(call.get("id"), str | None):
        raise InvalidRequest(f'{name} must be {{"id": "...", "function": {{...}}}}, got {short(call)}')
    if isinstance(given := function.get("arguments") or {}, str):
        budget.check_text(given, f"{name}.function.arguments")
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
        to_json(arguments)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidRequest(f"{name}.function.arguments must be a JSON object, got {short(given)}")
    if isinstance(given, str):
        budget.spend(arguments, f"{name}.function.arguments")
    function = {"name": tool_name(function.get("name"), f"{name}.function.name"), "arguments": arguments}
    return ({"id": call["id"]} if call.get("id") is not None else {}) | {"type": "function", "function": function}


def _part(part: Any, name: str) -> Message:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image"}:
            return {"type": "image"}
    raise InvalidRequest(f'{name} must be {{"type": "text", "text": "..."}} or {{"type": "image"}}, got {short(part)}')
