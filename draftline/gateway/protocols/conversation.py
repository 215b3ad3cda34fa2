"""Gathers any protocol's turns as the messages, images and tools that the client takes."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import Field, ValidationInfo, field_validator

from draftline.chat.options import MOST_TOOLS
from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Json, Keywords, given
from draftline.gateway.protocols.fields import Fields


class Image(NamedTuple):
    url: str


Content = str | Iterable[str | Image]


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._images: list[str] = []

    def add(self, role: str, content: Content | None, fields: Json | None = None) -> None:
        parts = content if content is None or isinstance(content, str) else self._parts(content)
        self.messages.append((fields or {}) | {"role": role, "content": parts})

    def extend(self, role: str, content: Content) -> Json:
        """Goes on with the last turn if it has this role, since many templates want the roles to alternate."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.add(role, [])
        turn = self.messages[-1]
        turn["content"] += self._parts([content] if isinstance(content, str) else content)
        return turn

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self.extend("assistant", [])
            turn["reasoning"] = turn.get("reasoning", "") + text

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.extend("assistant", []).setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, content: Content) -> None:
        self.add("tool", content, {"tool_call_id": call_id})

    def keywords(self) -> Keywords:
        return given(messages=self.messages, images=self._images or None)

    def _parts(self, content: Iterable[str | Image]) -> list[Json]:
        parts = list(content)
        self._images += [_checked_url(part.url) for part in parts if isinstance(part, Image)]
        return [{"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part} for part in parts]


class TemplateFields(Fields):
    """vLLM's fields for the chat template, which every route with a conversation takes."""

    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    thinking_budget: int | None = Field(None, alias="thinking_token_budget")

    _prompt: Keywords

    @property
    def chat_prompt(self) -> Keywords:
        return self._prompt

    @field_validator("messages", "input", mode="before", check_fields=False)
    @classmethod
    def _refuse_too_many(cls, turns: Any, info: ValidationInfo) -> Any:
        """Before each turn is validated. The context is the `Limits`."""
        if info.context and isinstance(turns, list) and len(turns) > (most := info.context.max_messages):
            problem = f"{info.field_name} has {len(turns)} entries, above limits.max_messages ({most})"
            raise ApiError(problem, info.field_name)
        return turns

    @field_validator("tools", mode="before", check_fields=False)
    @classmethod
    def _refuse_too_many_tools(cls, tools: Any) -> Any:
        """Twice the limit, since namespaces and hosted tools do not count towards it."""
        lists, count = [tools], 0
        while lists and count <= 2 * MOST_TOOLS:
            if isinstance(listed := lists.pop(), list):
                count += len(listed)
                lists += [tool["tools"] for tool in listed if isinstance(tool, dict) and "tools" in tool]
        if count > 2 * MOST_TOOLS:
            raise ApiError(f"tools may hold {MOST_TOOLS} tools, got at least {count}", "tools")
        return tools

    def model_post_init(self, _: Any) -> None:
        """Here, so that a large body's thread does it."""
        own = self.conversation()
        shared = given(**{name: getattr(self, name) for name in TemplateFields.model_fields})
        variables = own.pop("chat_template_kwargs", {}) | shared.pop("chat_template_kwargs", {})
        self._prompt = own | shared | given(chat_template_kwargs=variables or None)

    @abstractmethod
    def conversation(self) -> Keywords:
        """What the protocol's own fields say."""


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = given(name=name, description=description, parameters=parameters, strict=strict)
    return {"type": "function", "function": function}


def tool_keywords(tools: list[Json], choice: Any, allows_several: bool | None) -> Keywords:
    """Some clients send the other two beside an empty list of tools."""
    if not tools and choice in (None, "none", "auto"):
        return {}
    if not tools:
        raise ApiError("tool_choice asks for a call, but the request has no function tools", "tool_choice")
    return given(tools=tools, tool_choice=choice, parallel_tool_calls=allows_several)


def _checked_url(url: str) -> str:
    """The client would take any other string for a path on this machine."""
    if not url.startswith(("data:", "http://", "https://")):
        raise ApiError(f"image_url must be a data URL or an http(s) URL, got {url!r:.60}", "messages")
    return url
