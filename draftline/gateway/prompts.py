"""The prompts of a request, as keyword arguments for the client."""

from http import HTTPStatus
from pathlib import PurePath
from typing import Any

from draftline.config import Settings
from draftline.gateway.embeds import read_embeds
from draftline.gateway.errors import ApiError
from draftline.gateway.requests import ChatRequest, CompletionRequest, ImagePart

Prompt = dict[str, Any]


def check_model(name: str | None, settings: Settings) -> None:
    served = settings.model
    if name and name != served and name != PurePath(served).name:
        problem = f"this server has the model {served!r}, not {name!r:.100}"
        raise ApiError(problem, "model", HTTPStatus.NOT_FOUND, "model_not_found")


def chat_prompt(request: ChatRequest) -> Prompt:
    messages, images = [], []
    for message in request.messages:
        content: Any = message.content
        if isinstance(content, list):
            images += [_checked_url(part.url) for part in content if isinstance(part, ImagePart)]
            content = [{"type": "image"} if isinstance(part, ImagePart) else part.model_dump() for part in content]
        # Few chat templates know OpenAI's newer name for the system role.
        role = "system" if message.role == "developer" else message.role
        extras = {name: value for name, value in (message.model_extra or {}).items() if value is not None}
        messages.append(extras | {"role": role, "content": content})
    return {"messages": messages, "images": images or None}


def completion_prompts(request: CompletionRequest, settings: Settings) -> list[Prompt]:
    given: Any = request.prompt_embeds or request.prompt
    if not given or (request.prompt_embeds and request.prompt):
        raise ApiError("give either prompt or prompt_embeds, and not an empty one", "prompt")
    items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(items) > (most := settings.engine.max_batch_size):
        raise ApiError(f"{len(items)} prompts came, above engine.max_batch_size ({most})", "prompt")
    if request.echo and (request.prompt_embeds or request.logprobs is not None or not isinstance(items[0], str)):
        raise ApiError("echo works only with a text prompt and without logprobs", "echo")
    if not request.prompt_embeds:
        return [{"prompt" if isinstance(item, str) else "input_ids": item} for item in items]
    return [{"input_embeds": rows} for rows in read_embeds(items, settings.limits.max_embedding_bytes)]


def _checked_url(url: str) -> str:
    """The client would take any other string for a path on this machine."""
    if not url.startswith(("data:", "http://", "https://")):
        raise ApiError(f"image_url must be a data URL or an http(s) URL, got {url!r:.60}", "messages")
    return url
