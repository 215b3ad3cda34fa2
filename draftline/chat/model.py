"""How one checkpoint chats: its template, and the format of its calls and reasoning."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from draftline.chat import history
from draftline.chat.formats.base import CallFormat
from draftline.chat.formats.known import FORMATS, find_format, find_thinking
from draftline.chat.markers import Markers, is_marker
from draftline.chat.options import ChatOptions
from draftline.chat.parser import OutputParser, Start
from draftline.chat.template import ChatTemplate, Message
from draftline.errors import InvalidRequest, SetupError

Escape = Callable[[Any], Any]
_TAIL_IDS = 16


class ChatModel:
    """Thread-safe."""

    def __init__(
        self,
        template: ChatTemplate | None,
        added_tokens: Mapping[str, int],
        decode: Callable[[list[int], bool], str],
        tool_format: str = "auto",
    ) -> None:
        if tool_format != "auto" and tool_format not in FORMATS:
            raise SetupError(f"tool_format must be auto or one of {', '.join(sorted(FORMATS))}, got {tool_format!r}")
        self._template, self._decode = template, decode
        source = template.source if template else ""
        found = find_format(template) if template else None
        self.format_name = found if tool_format == "auto" else tool_format
        self._calls = FORMATS.get(self.format_name or "")
        self.thinking = find_thinking(source, added_tokens)
        literals = [*(self._calls.literals if self._calls else ()), *(self.thinking or ())]
        self.markers = Markers(added_tokens, literals)
        written = "\0".join([source, history.RESULT_OPEN, history.RESULT_CLOSE, *literals])
        self.control_tokens = frozenset(token for token in added_tokens if is_marker(token) and token in written)
        """The added tokens that give a chat its structure. Many are not flagged as special."""

    @property
    def calls(self) -> CallFormat:
        if self._calls is None:
            raise InvalidRequest("tools cannot be used: the model writes calls in no known format; set tool_format")
        return self._calls

    def render(self, messages: list[Message], options: ChatOptions, escape: Escape) -> str:
        """`escape` keeps the control tokens in a client's strings from acting as such."""
        template = self._template
        assert template
        if options.continue_final_message and "tool_calls" in messages[-1]:
            raise InvalidRequest("continue_final_message cannot continue a turn that has tool_calls")
        messages = [self._escaped(message, escape) for message in messages]
        messages = history.with_calls(history.with_system_turns(messages, template), self._calls, template)
        tools = escape([tool.definition for tool in options.tools])
        if tools:
            calls = self.calls
            if not template.shown_tools:
                messages, tools = history.with_tools_described(messages, tools, calls, template), []
        return template.render(
            messages,
            options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            tools=tools or None,
            variables=escape(dict(options.variables)),
        )

    def parser(self, options: ChatOptions, prompt_ids: np.ndarray) -> OutputParser:
        tools, start = options.callable_tools, self.start(options, prompt_ids)
        calls = self.calls if tools else None
        return OutputParser(self.markers, calls, tools, self.thinking, start, options.continue_final_message)

    def start(self, options: ChatOptions, prompt_ids: np.ndarray) -> Start:
        if not self.thinking:
            return Start.TEXT
        opening, closing = self.markers.mark(self.thinking.open), self.markers.mark(self.thinking.close)
        if options.continue_final_message and (ids := self._ids(opening[0], closing)):
            found = np.asarray(prompt_ids)[np.isin(prompt_ids, ids)]
            return Start.REASONING if found.size and found[-1] == ids[0] else Start.TEXT
        symbols = self.markers.symbol_by_id
        tail = "".join(symbols.get(id_) or self._decode([id_], False) for id_ in map(int, prompt_ids[-_TAIL_IDS:]))
        if tail.rstrip().endswith(opening):
            return Start.REASONING
        return Start.TEXT if options.continue_final_message or tail.rstrip().endswith(closing) else Start.TURN

    def _ids(self, *symbols: str) -> list[int]:
        """Empty unless all are tokens."""
        ids = self.markers.id_by_symbol
        return [ids[symbol] for symbol in symbols] if all(symbol in ids for symbol in symbols) else []

    def _escaped(self, message: Message, escape: Escape) -> Message:
        """An answer that came back unparsed holds its reasoning, whose markers stay markers."""
        escaped, text = escape(message), message["content"]
        if self.thinking and message["role"] == "assistant" and "reasoning" not in message:
            if isinstance(text, list) and len(text) == 1:
                text = text[0].get("text")
            if isinstance(text, str):
                head = re.match(rf"(\s*{re.escape(self.thinking.open)})?", text)
                assert head
                reasoning, closing, answer = text[head.end() :].partition(self.thinking.close)
                escaped["content"] = head[0] + escape(reasoning) + closing + escape(answer)
        return escaped
