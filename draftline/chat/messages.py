"""Parses and checks JSON chat messages."""

import json
from typing import Any

from draftline.chat.template import Message
from draftline.errors import InvalidRequest

# Templates splice the role into control tokens, so it cannot be free text.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def parse_messages(text: str, image_count: int, max_depth: int) -> list[Message]:
    """Images that no part asks for go before the last user turn's text."""
    too_deep = InvalidRequest(f"messages is nested deeper than limits.max_message_depth ({max_depth})")
    try:
        parsed = json.loads(text.removeprefix("\ufeff"))
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise InvalidRequest(f"messages must be a JSON list of chat messages, got invalid JSON: {error}") from error
    if _is_deeper(parsed, max_depth):
        raise too_deep
    if not isinstance(parsed, list) or not parsed:
        raise InvalidRequest(f"messages must be a JSON list of one or more messages, got {_short(parsed)}")
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(parsed)]
    image_parts = sum(part["type"] == "image" for message in messages for part in _parts(message))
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
    last["content"] = [{"type": "image"}] * count + _parts(last)


def _parts(message: Message) -> list[Message]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _message(message: Any, name: str) -> Message:
    if not isinstance(message, dict):
        raise InvalidRequest(f"{name} must be an object with role and content, got {_short(message)}")
    if message.get("role") not in _ROLES:
        raise InvalidRequest(f"{name}.role must be one of {', '.join(_ROLES)}, got {_short(message.get('role'))}")
    content = message.get("content")
    if isinstance(content, list):
        content = [_part(part, f"{name}.content[{index}]") for index, part in enumerate(content)]
    elif not isinstance(content, str) and not (content is None and message["role"] == "assistant"):
        raise InvalidRequest(f"{name}.content must be a string or a list of parts, got {_short(content)}")
    return message | {"content": content or ""}


def _part(part: Any, name: str) -> Message:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image"}:
            return {"type": "image"}
    raise InvalidRequest(f'{name} must be {{"type": "text", "text": "..."}} or {{"type": "image"}}, got {_short(part)}')


def _is_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        containers = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
        level = [child for children in containers for child in children]
    return any(map(_nests, level))


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


def _short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
