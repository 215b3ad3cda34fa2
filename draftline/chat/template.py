"""Finds a model's chat template and renders messages in the form that it understands."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.textfiles import read_json, read_text

Message = dict[str, Any]
IMAGE_MARKER = "<image>"

_PROBE = "Zq7probe"
_FIELDS_WITH_CONTENT = ("tool_calls", "function_call", "image", "images", "audio")
# The format that original LLaVA checkpoints were trained on. They do not carry it themselves.
_VICUNA = (
    "{% if messages[0].role not in ('system', 'developer') %}"
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions. {% endif %}"
    "{% for message in messages %}"
    "{% if message.role in ('system', 'developer') %}{{ message.content + ' ' }}"
    "{% elif message.role == 'user' %}{{ 'USER: ' + message.content + ' ' }}"
    "{% elif message.role == 'assistant' %}{{ 'ASSISTANT: ' + message.content + eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def find_template(settings: Settings, folder: Path, tokenizer_template: str | dict[str, str] | None) -> str | None:
    """The operator's template, else the processor's, else the tokenizer's."""
    if settings.vision.chat_template:
        return read_text(Path(settings.vision.chat_template))
    if (folder / "chat_template.json").exists():
        return read_json(folder / "chat_template.json")["chat_template"]
    if isinstance(tokenizer_template, dict):
        return tokenizer_template.get("default")
    if tokenizer_template is None and "mm_vision_tower" in read_json(folder / "config.json"):
        return _VICUNA
    return tokenizer_template


class ChatTemplate:
    """Templates take a message's content as a string, as a list of parts, or either. Probes tell which."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._source = source
        self._variables = dict(special_tokens)
        self._drops_role = cache(self._probe_role)
        text = {"type": "text", "text": _PROBE}
        as_parts = self._probe([text])
        self._takes_strings = _PROBE in self._probe(_PROBE)
        self._takes_parts = _PROBE in as_parts and repr(text) not in as_parts
        self._takes_images = self._takes_parts and self._probe([{"type": "image"}, text]) not in (
            "",
            as_parts,
        )
        if not (self._takes_strings or self._takes_parts):
            raise SetupError("the chat template does not render a user message; set vision.chat_template")

    def render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        for index, message in enumerate(messages):
            self._check_nothing_is_lost(message, f"messages[{index}]")
        adapted = [message | {"content": self._adapt(message["content"])} for message in messages]
        try:
            return self._render(adapted, add_generation_prompt)
        except Exception as error:  # A template is a program, and may fail in any way on odd messages.
            raise InvalidRequest(f"the model's chat template refused messages: {error}") from error

    def after_answer(self) -> str:
        """What the template writes after the assistant's words."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        return self.render(turns, add_generation_prompt=False).partition(_PROBE)[2]

    def _check_nothing_is_lost(self, message: Message, name: str) -> None:
        """Templates pass over what they do not know, without a word."""
        if message["role"] not in ("user", "assistant") and self._drops_role(message["role"]):
            raise InvalidRequest(f"{name} would be lost: the model's chat template has no {message['role']} role")
        for field in _FIELDS_WITH_CONTENT:
            if message.get(field) and not re.search(rf"""\.{field}\b|['"]{field}['"]\s*(\]|\)|in )""", self._source):
                raise InvalidRequest(f"{name}.{field} would be lost: the model's chat template reads no such field")

    def _probe_role(self, role: str) -> bool:
        """Whether the role's text is missing both before a chat and after it."""
        probe, user, answer = (
            {"role": speaker, "content": self._adapt(text)}
            for speaker, text in ((role, _PROBE), ("user", "Hello"), ("assistant", "Hi"))
        )
        try:
            chats = ([probe, user], [user, answer, probe])
            return all(_PROBE not in self._render(chat, add_generation_prompt=True) for chat in chats)
        except Exception:  # Such a template refuses the role in its own words.
            return False

    def _adapt(self, content: str | list[Message]) -> str | list[Message]:
        if not isinstance(content, str):
            has_images = any(part["type"] == "image" for part in content)
            if self._takes_images if has_images else self._takes_parts:
                return content
            content = "".join(part.get("text", f"{IMAGE_MARKER}\n") for part in content)
        return content if self._takes_strings else [{"type": "text", "text": content}]

    def _probe(self, content: str | list[Message]) -> str:
        try:
            return self._render([{"role": "user", "content": content}], add_generation_prompt=True)
        except Exception:
            return ""

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered = render_jinja_template(
            [messages],
            chat_template=self._source,
            add_generation_prompt=add_generation_prompt,
            **self._variables,
        )
        return rendered[0][0]
