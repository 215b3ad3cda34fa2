"""Takes reasoning and tool calls out of an answer as it arrives."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto

from draftline.chat.events import Event, Reasoning, Text, ToolCall
from draftline.chat.formats.base import Call, CallFormat, Thinking
from draftline.chat.json_values import to_json
from draftline.chat.markers import Markers
from draftline.chat.options import Tool
from draftline.chat.reader import MalformedCall, Reader, Reading


class Start(Enum):
    """Where the prompt leaves the model."""

    TURN = auto()
    """It may reason first."""
    REASONING = auto()
    TEXT = auto()


class OutputParser:
    """One answer. A call is reported once it is whole; a cut or malformed one stays in the text."""

    def __init__(
        self,
        markers: Markers,
        calls: CallFormat | None,
        tools: Sequence[Tool],
        thinking: Thinking | None,
        start: Start,
        is_continued: bool = False,
    ) -> None:
        self.call_count = self.reasoning_tokens = 0
        self._reader = Reader(markers)
        self._symbols = markers.symbol_by_id
        self._tools = {tool.name: tool for tool in tools}
        self._events: list[Event] = []
        self._shown: dict[int, str] = {}
        """The text of each symbol, which is none for a skipped special token."""
        self._is_reasoning = self._follows_skipped = False
        self._steps = self._answer(calls if tools else None, thinking, start, is_continued)
        next(self._steps, None)

    def feed(self, tokens: Iterable[tuple[int, str]]) -> list[Event]:
        """Takes ids, each with the text that it adds."""
        for id_, text in tokens:
            if text and self._follows_skipped:
                # A character that the marker broke off is decoded late, and would land inside a call.
                text, self._follows_skipped = text.removeprefix("\ufffd"), False
            if symbol := self._symbols.get(id_):
                self._follows_skipped = not text
                # Before the marker may stand what is left of a broken character.
                spelling = self._reader.markers.spell(symbol)
                self._shown[ord(symbol)] = spelling if text.endswith(spelling) else ""
                text = text.removesuffix(spelling) + symbol
            was_reasoning = self._is_reasoning
            self._reader.rest += text
            next(self._steps, None)
            self.reasoning_tokens += was_reasoning and self._is_reasoning
        return self._new_events()

    def finish(self, text: str = "", is_cut: bool = False) -> list[Event]:
        """`is_cut` says that a limit ended the answer, not the model."""
        self._reader.rest += text
        self._reader.has_ended, self._reader.is_cut = True, is_cut
        next(self._steps, None)
        return self._new_events()

    def _new_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def _pass_on(self, passage: "_Passage", *literals: str) -> Reading[str | None]:
        return self._reader.stream(literals, lambda marked: passage.add(marked.translate(self._shown)))

    def _answer(
        self, calls: CallFormat | None, thinking: Thinking | None, start: Start, is_continued: bool
    ) -> Reading[None]:
        reader, padding = self._reader, ""
        if thinking and (
            start is Start.REASONING or (start is Start.TURN and (yield from reader.accept(thinking.open)))
        ):
            self._is_reasoning, padding = True, thinking.padding
            reasoning = _Passage(self._events, Reasoning, "" if is_continued else padding, padding)
            yield from self._pass_on(reasoning, thinking.close)
            self._is_reasoning = False
            yield from reader.accept(thinking.close)
        text = _Passage(self._events, Text, padding, "\n" if calls and calls.lead else "")
        if calls and not is_continued and (yield from calls.begins_bare(reader)):
            text = yield from self._calls(calls, "", text)
        while calls and (opener := (yield from self._pass_on(text, *calls.openers))):
            text = yield from self._calls(calls, opener, text)
        yield from self._pass_on(text)
        text.flush()

    def _calls(self, calls: CallFormat, opener: str, text: "_Passage") -> Reading["_Passage"]:
        """Reads one run of calls. Returns the passage that the text after it belongs to."""
        reader = self._reader
        reader.taken.clear()
        with suppress(MalformedCall):
            yield from reader.expect(opener)
            yield from reader.accept(calls.first)
            while True:
                found = yield from calls.read(reader, self._tools)
                if not opener and any(call.name not in self._tools for call in found):
                    raise MalformedCall  # With no marker, it is an answer in JSON.
                if not (yield from reader.accept(calls.close)) and (reader.is_cut or reader.rest.strip()):
                    raise MalformedCall
                self._report(found)
                text = _Passage(self._events, Text, "\n", "\n", follows_call=True)
                reader.taken.clear()
                if not (yield from reader.accept(calls.between)):
                    break
            yield from reader.accept(calls.last)
            reader.taken.clear()
        text.add("".join(reader.taken).translate(self._shown))
        return text

    def _report(self, calls: list[Call]) -> None:
        try:
            self._events += [ToolCall(call.name, to_json(call.arguments)) for call in calls]
        except (ValueError, RecursionError) as error:  # NaN is not JSON.
            raise MalformedCall from error
        self.call_count += len(calls)


class _Passage:
    """Text or reasoning, less the padding that the template puts back around it.

    What may be padding is held until more text follows, and so is a passage that is all whitespace so far.
    """

    def __init__(
        self, events: list[Event], kind: type[Text | Reasoning], before: str, after: str, follows_call: bool = False
    ) -> None:
        self._events, self._kind, self._before, self._after = events, kind, before, after
        self._follows_call = follows_call
        self._held = ""
        self._has_begun = False

    def add(self, text: str) -> None:
        if not self._has_begun and not self._held:
            text = text.lstrip(self._before)
        body = text.rstrip(self._after)
        if not (body if self._has_begun else body.strip()):
            self._held += text
            return
        self._events.append(self._kind(self._held + body))
        self._held, self._has_begun = text[len(body) :], True

    def flush(self) -> None:
        if self._held and (self._has_begun or not self._follows_call):
            self._events.append(self._kind(self._held))
