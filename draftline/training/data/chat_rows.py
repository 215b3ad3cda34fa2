"""Reads a recorded chat, from OpenAI's `messages`, ShareGPT or a server's record, as its last request."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftline.errors import SetupError
from draftline.record_files import VERSION_KEY, check_version

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """With a part of type `image` for each image."""
    images: tuple[Path | str, ...] = ()
    """Files or URLs."""
    tools: list[Any] | None = None
    max_tokens: int | None = None
    variables: dict[str, Any] | None = None
    """For the chat template."""
    is_raw: bool = False
    """A served prompt that took no template. Its text is the only message."""

    @property
    def question(self) -> str:
        """What the user said last."""
        return text_of(next(message for message in reversed(self.messages) if message["role"] == "user"))

    def earlier_requests(self) -> list["Chat"]:
        """The chat as it stood at each user turn before its end."""
        ends = [end for end, message in enumerate(self.messages[:-1], start=1) if message["role"] == "user"]
        return [] if self.images else [replace(self, messages=self.messages[:end]) for end in ends]


def is_chat_row(row: Any) -> bool:
    """A `prompt` comes first, in a row that has both."""
    if not isinstance(row, dict) or isinstance(row.get("prompt"), str):
        return False
    return VERSION_KEY in row or any(isinstance(row.get(key), list) for key in ("messages", "conversations"))


def read_chat(row: dict[str, Any], origin: str, folder: Path) -> Chat:
    """For a row whose `chat_request` is not empty. Its images' paths start from `folder`."""
    messages, files = chat_request(row, origin), image_paths(row, origin, folder)
    places = sum(part["type"] == "image" for message in messages for part in parts_of(message))
    if files and not places:
        _add_image_parts(messages, len(files))
    elif places != len(files):
        raise SetupError(f'{origin}: has {places} parts of type "image", but names {len(files)} images')
    images: list[Path | str] = []

    def placed(part: dict[str, Any]) -> dict[str, Any]:
        match part:
            case {"type": "image"}:
                images.append(files.pop(0))
            case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
                is_url = url.startswith(("data:", "http://", "https://"))
                images.extend([url] if is_url else image_paths({"images": [url]}, origin, folder))
            case _:
                return part
        return {"type": "image"}

    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = list(map(placed, message["content"]))
    limit = row.get("max_completion_tokens") or row.get("max_tokens")
    if not isinstance(limit, int | None):
        raise SetupError(f"{origin}: max_tokens must be a whole number, got {json.dumps(limit):.80}")
    if not isinstance(variables := row.get("chat_template_kwargs"), dict | None):
        raise SetupError(f"{origin}: chat_template_kwargs must be an object, got {json.dumps(variables):.80}")
    return Chat(messages, tuple(images), _tools(row, origin), limit, variables, _is_raw(row))


def image_paths(row: dict[str, Any], origin: str, folder: Path) -> list[Path]:
    given = row.get("images") or row.get("image") or []
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) for name in names):
        raise SetupError(f"{origin}: images must be paths, got {json.dumps(given):.80}")
    try:
        for name in names:
            (folder / name).open("rb").close()
    except OSError as error:
        raise SetupError(f"{origin}: cannot read image {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise SetupError(f"{origin}: images must be paths, got {json.dumps(given):.80}") from error
    return [folder / name for name in names]


def chat_request(row: dict[str, Any], origin: str) -> list[Message]:
    """Without the answers at its end, which the target gives anew. Empty if no user speaks, as in parts of ShareGPT."""
    check_version(row, origin)
    if _is_raw(row):
        return [{"role": "user", "content": row["raw_prompt"]}]
    turns: list[Any] = next((row[key] for key in ("messages", "conversations") if isinstance(row.get(key), list)), [])
    messages = [_message(turn, f"{origin}, message {number}") for number, turn in enumerate(turns, start=1)]
    if isinstance(system := row.get("system"), str) and system:
        messages.insert(0, {"role": "system", "content": system})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages if any(message["role"] == "user" for message in messages) else []


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def _is_raw(row: dict[str, Any]) -> bool:
    return VERSION_KEY in row and isinstance(row.get("raw_prompt"), str)


def _tools(row: dict[str, Any], origin: str) -> list[Any] | None:
    tools = row.get("tools") or None
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools  # Tables often hold them as JSON text.
    except (ValueError, RecursionError) as error:
        raise SetupError(f'{origin}: "tools" is not valid JSON') from error
    if tools and not isinstance(tools, list):
        raise SetupError(f'{origin}: "tools" must be a list, got {json.dumps(tools):.80}')
    return tools or None


def _add_image_parts(messages: list[Message], count: int) -> None:
    """Before the first question, where LLaVA's rows mark them with `<image>`."""
    first = next(message for message in messages if message["role"] == "user")
    if isinstance(text := first.get("content"), str):
        first["content"] = text.replace("<image>", "", count).strip()
    first["content"] = [{"type": "image"}] * count + parts_of(first)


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
