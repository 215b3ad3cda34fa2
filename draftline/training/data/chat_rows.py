"""Reads a recorded chat, as OpenAI's `messages` or as ShareGPT, into the request that its last answer replied to."""

import json
from typing import Any

from draftline.errors import SetupError

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def is_chat_row(row: Any) -> bool:
    return isinstance(row, dict) and any(isinstance(row.get(key), list) for key in ("messages", "conversations"))


def chat_request(row: dict[str, Any], origin: str) -> list[Message]:
    """Without the answers at its end, which the target gives anew. Empty if no user speaks, as in parts of ShareGPT."""
    turns = row["messages"] if isinstance(row.get("messages"), list) else row["conversations"]
    messages = [_message(turn, f"{origin}, message {number}") for number, turn in enumerate(turns, start=1)]
    if isinstance(system := row.get("system"), str) and system:
        messages.insert(0, {"role": "system", "content": system})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages if any(message["role"] == "user" for message in messages) else []


def chat_tools(row: dict[str, Any], origin: str) -> list[Any] | None:
    tools = row.get("tools") or None
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools  # Tables often hold them as JSON text.
    except (ValueError, RecursionError) as error:
        raise SetupError(f'{origin}: "tools" is not valid JSON') from error
    if tools and not isinstance(tools, list):
        raise SetupError(f'{origin}: "tools" must be a list, got {json.dumps(tools):.80}')
    return tools or None


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def _message(turn: Any, origin: str) -> Message:
    match turn:
        case {"from": str(speaker), "value": str(text)}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text}
        case {"role": str()} if _is_content(turn.get("content")):
            return {key: value for key, value in turn.items() if value is not None or key == "content"}
    raise SetupError(f'{origin}: expected "role" and "content", or "from" and "value"; got {json.dumps(turn):.80}')


def _is_content(content: Any) -> bool:
    return all(map(_is_part, content)) if isinstance(content, list) else isinstance(content, str | None)


def _is_part(part: Any) -> bool:
    match part:
        case {"type": "text"}:
            return isinstance(part.get("text"), str)
        case {"type": "image_url", "image_url": str() | {"url": str()}}:
            return True
        case {"type": str(kind)}:
            return kind != "image_url"
    return False
