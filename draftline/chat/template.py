"""Finds a model's chat template and renders messages in the form that it understands."""

import json
import re
from collections.abc import Mapping
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from draftline.chat.supplied_templates import supplied_template
from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.files.formats import read_table
from draftline.textfiles import read_text

Message = dict[str, Any]
IMAGE_MARKER = "<image>"

_PROBE = "Zq7probe"
PROBE_CALL = "zq7call", {"zq7key": "zq7value"}
_PROBE_TOOL = {
    "name": "zq7tool",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "What."}}, "required": []},
}
_HELLO, _HI = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}
_OWN_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message"}
    | {"chat_template", "conversations", "return_assistant_tokens_mask"}
)
_LONGEST_REFUSAL = 300
_FIELDS_WITH_CONTENT = ("function_call", "image", "images", "audio")


def find_template(settings: Settings, folder: Path, tokenizer_template: str | dict[str, str] | None) -> str | None:
    """The operator's template, else the processor's, else the tokenizer's, else ours for the family."""
    if settings.vision.chat_template:
        return read_text(Path(settings.vision.chat_template))
    if (path := folder / "chat_template.json").exists():
        if "chat_template" not in (table := read_table(path)):
            raise SetupError(f'{path} has no "chat_template"; remove it, or set vision.chat_template')
        return table["chat_template"]
    if isinstance(tokenizer_template, dict):
        return tokenizer_template.get("default")
    return supplied_template(folder) if tokenizer_template is None else tokenizer_template


class ChatTemplate:
    """Templates differ in what they take, and pass over the rest without a word. Probes tell what this one takes."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._variables = dict(special_tokens)
        self._drops_role = cache(self._probe_role)
        self.takes_calls = cache(self._probe_calls)
        """Whether it writes so many calls in a turn, and the turn's text if there is some."""
        text = {"type": "text", "text": _PROBE}
        as_parts = self._probe([text])
        self._takes_strings = _PROBE in self._probe(_PROBE)
        self._takes_parts = _PROBE in as_parts and repr(text) not in as_parts
        self._takes_images = self._takes_parts and self._probe([{"type": "image"}, text]) not in (
            "",
            as_parts,
        )
        self._glues_parts = _PROBE * 2 in self._probe([text, text])
        if not (self._takes_strings or self._takes_parts):
            raise SetupError("the chat template does not render a user message; set vision.chat_template")

        system = {"role": "system", "content": _PROBE}
        self.takes_system = _PROBE in self._try([system, _HELLO])
        self.takes_late_system = self._try([system, system, _HELLO, system]).count(_PROBE) == 3
        with_tools = self._try([_HELLO], tools=[{"type": "function", "function": _PROBE_TOOL}])
        self.shown_tools = with_tools if "zq7tool" in with_tools else ""
        """A prompt with a tool, if it lists tools."""
        shown = (self._try(_round_trip(1, "", arguments)) for arguments in (PROBE_CALL[1], json.dumps(PROBE_CALL[1])))
        self.shown_call = next((text for text in shown if "zq7value" in text), "")
        """A chat with PROBE_CALL, if it writes calls."""
        result = _round_trip(1, "", PROBE_CALL[1])
        if not self.takes_calls(1, False):
            result[1] = _HI
        knows_tools = bool(self.shown_tools or self.shown_call or self.names_role("tool"))
        self.takes_results = knows_tools and "zq7result" in self._try(result)

    def names_role(self, role: str) -> bool:
        """Many templates write out any role, though the model never saw it."""
        return bool(re.search(rf"""['"]{role}['"]""", self.source))

    def render(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        *,
        continue_final_message: bool = False,
        tools: list[Message] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        variables = variables or {}
        if taken := sorted(variables.keys() & (_OWN_VARIABLES | self._variables.keys())):
            raise InvalidRequest(f"chat_template_kwargs cannot set {taken[0]}")
        has_calls = False
        for index, message in enumerate(messages):
            has_calls = "tool_calls" in message or (has_calls and message["role"] == "tool")
            self._check_nothing_is_lost(message, f"messages[{index}]", has_calls)
        try:
            return self._render(
                self._adapted(messages),
                add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                **variables,
            )
        except Exception as error:  # A template is a program, and may fail in any way on odd messages.
            reason = " ".join(str(error)[:_LONGEST_REFUSAL].split())
            raise InvalidRequest(f"the model's chat template refused messages: {reason}") from error

    def after_answer(self) -> str:
        """What the template writes after the assistant's words."""
        turns = [_HELLO, {"role": "assistant", "content": _PROBE}]
        return self.render(turns, add_generation_prompt=False).partition(_PROBE)[2]

    def _check_nothing_is_lost(self, message: Message, name: str, follows_calls: bool) -> None:
        role = message["role"]
        if role not in ("user", "assistant") and not follows_calls and self._drops_role(role):
            lack = "takes a tool turn only after tool_calls" if role == "tool" else f"has no {role} role"
            raise InvalidRequest(f"{name} would be lost: the model's chat template {lack}")
        for field in _FIELDS_WITH_CONTENT:
            if message.get(field) and not re.search(rf"""\.{field}\b|['"]{field}['"]\s*(\]|\)|in )""", self.source):
                raise InvalidRequest(f"{name}.{field} would be lost: the model's chat template reads no such field")

    def _probe_role(self, role: str) -> bool:
        """Whether the role's text is missing both before a chat and after it."""
        probe = {"role": role, "content": _PROBE}
        try:
            chats = ([probe, _HELLO], [_HELLO, _HI, probe])
            return all(_PROBE not in self._render(self._adapted(chat), True) for chat in chats)
        except Exception:  # Such a template refuses the role in its own words.
            return False

    def _probe_calls(self, count: int, has_text: bool) -> bool:
        shown = self._try(_round_trip(count, _PROBE * has_text, PROBE_CALL[1]))
        is_python = repr(PROBE_CALL[1]) in shown  # It wants the arguments as text.
        return shown.count("zq7value") == count and (_PROBE in shown) == has_text and not is_python

    def _adapted(self, messages: list[Message]) -> list[Message]:
        return [message | {"content": self._adapt(message["content"], message["role"])} for message in messages]

    def _adapt(self, content: str | list[Message], role: str) -> str | list[Message]:
        """Content goes in as a string or as a list of parts, whichever the template takes."""
        if not isinstance(content, str):
            has_images = any(part["type"] == "image" for part in content)
            # Some templates take parts from the user alone.
            if self._takes_images if has_images else self._takes_parts and (role == "user" or not self._takes_strings):
                return _with_texts_joined(content) if self._glues_parts else content
            content = "".join(part.get("text", f"{IMAGE_MARKER}\n") for part in _with_texts_joined(content))
        return content if self._takes_strings else [{"type": "text", "text": content}]

    def _probe(self, content: str | list[Message]) -> str:
        try:
            return self._render([{"role": "user", "content": content}], True)
        except Exception:
            return ""

    def _try(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._render(self._adapted(messages), True, **arguments)
        except Exception:
            return ""

    def _render(self, messages: list[Message], add_generation_prompt: bool, /, **arguments: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        rendered = render_jinja_template(
            [messages],
            chat_template=self.source,
            add_generation_prompt=add_generation_prompt,
            **self._variables,
            **arguments,
        )
        return rendered[0][0]


def _round_trip(count: int, text: str, arguments: Any) -> list[Message]:
    ids, name = [f"call0000{n}" for n in range(count)], PROBE_CALL[0]
    calls = [{"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}} for id_ in ids]
    results = [{"role": "tool", "tool_call_id": id_, "name": name, "content": "zq7result"} for id_ in ids]
    return [_HELLO, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


def _with_texts_joined(content: list[Message]) -> list[Message]:
    """A line break goes between text parts that follow each other."""
    joined: list[Message] = []
    for is_text, group in groupby(content, key=lambda part: part["type"] == "text"):
        run = list(group)
        joined += [{"type": "text", "text": "\n".join(part["text"] for part in run)}] if is_text else run
    return joined
