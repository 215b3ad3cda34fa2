"""Reads an answer that is still arriving."""

import json
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

from draftline.chat.markers import Markers

T = TypeVar("T")
Reading = Generator[None, None, T]
"""Yields when it needs more of the answer, so its result cannot depend on where the chunks end."""

SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r"[\w\s,:.+-]*")


class MalformedCall(ValueError):
    """What began as a call is none."""


class Reader:
    """Takes literals as a format spells them, and reads an answer whose marker tokens are symbols."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._mark = cache(markers.mark)
        self.rest = ""
        self.has_ended = self.is_cut = False
        self.taken: list[str] = []
        """What was read since the parser last cleared it."""

    def sees(self, literal: str) -> Reading[int | None]:
        """The length of the literal if it comes next, with any whitespace before and in it."""
        place = 0
        for wanted in "".join(self._mark(literal).split()):
            while (place := _end(SPACE, self.rest, place)) == len(self.rest):
                if self.has_ended:
                    return None
                yield
            if self.rest[place] != wanted:
                return None
            place += 1
        return place

    def accept(self, literal: str) -> Reading[bool]:
        if (length := (yield from self.sees(literal))) is not None:
            self._take(length)
        return length is not None

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise MalformedCall

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """As many of the characters as come next."""
        parts = [self._take(_end(characters, self.rest))]
        while not self.rest and not self.has_ended:
            yield
            parts.append(self._take(_end(characters, self.rest)))
        return "".join(parts)

    def stream(self, literals: tuple[str, ...], sink: Callable[[str], None]) -> Reading[str | None]:
        """Passes on the text before the first of the literals, and returns that, unread. None at the answer's end."""
        marked = {self._mark(literal): literal for literal in literals}
        whole, begun = _patterns(tuple(marked))
        while not (match := whole.search(self.rest)):
            held = None if self.has_ended else begun.search(self.rest)
            sink(self._take(held.start() if held else len(self.rest)))
            if self.has_ended:
                return None
            yield
        sink(self._take(match.start()))
        return marked[match[0]]

    def until(self, literal: str) -> Reading[str]:
        """Reads the literal too. The text keeps its symbols."""
        parts: list[str] = []
        yield from self.stream((literal,), parts.append)
        yield from self.expect(literal)
        return "".join(parts)

    def json(self) -> Reading[Any]:
        """An object or a list. It ends at its own bracket, whatever markers its strings hold."""
        yield from self.run(SPACE)
        start, depth = len(self.taken), 0
        while True:
            if self.rest[:1] in ("{", "["):
                depth += 1
            elif depth and self.rest[:1] in ("}", "]"):
                depth -= 1
            elif depth and self.rest[:1] == '"':
                yield from self._string()
            else:
                raise MalformedCall
            self._take(1)
            if not depth:
                return load_json(self.markers.spell("".join(self.taken[start:])))
            yield from self.run(_BETWEEN_STRINGS)

    def _string(self) -> Reading[None]:
        """Stops before the closing quote."""
        self._take(1)
        self._take(_end(_IN_STRING, self.rest))
        while not self.rest.startswith('"'):
            if self.has_ended:
                raise MalformedCall
            yield
            self._take(_end(_IN_STRING, self.rest))

    def _take(self, length: int) -> str:
        text, self.rest = self.rest[:length], self.rest[length:]
        self.taken.append(text)
        return text


def load_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # Models leave line breaks in strings unescaped.
    except (ValueError, RecursionError) as error:
        raise MalformedCall from error


def _end(run: re.Pattern[str], text: str, start: int = 0) -> int:
    match = run.match(text, start)
    assert match
    return match.end()


@cache
def _patterns(literals: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of the literals, and for the beginning of one at the end of a text."""
    beginnings = [literal[:length] for literal in literals for length in range(1, len(literal))]
    whole, begun = ("|".join(map(re.escape, words)) or "(?!)" for words in (literals, beginnings))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
