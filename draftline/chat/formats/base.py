"""What every format has: it reads calls, writes them, and gives their grammar."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftline.chat.options import NAME, Tool
from draftline.chat.reader import SPACE, MalformedCall, Reader, Reading
from draftline.chat.rules import Rules


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Thinking(NamedTuple):
    open: str
    close: str
    padding: str
    """What the template strips from the reasoning and the text after it, and puts back."""


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    """Two calls after a text are written: text, lead, opener, first, CALL, close, between, CALL, close, last."""

    lead: str = ""
    opener: str
    first: str = ""
    close: str = ""
    between: str
    last: str = ""
    other_openers: tuple[str, ...] = ()
    """Models also write these."""
    bare_starts: tuple[str, ...] = ()
    """With no opener, an answer that begins with one of these may be a call."""
    is_parallel: bool = True
    id_length: int | None = None
    """The template takes only call ids of so many letters and digits."""
    clue: str = ""
    """Gives away a template that does not write a call as its model does."""

    @abstractmethod
    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[list[Call]]:
        """One CALL."""

    @abstractmethod
    def write(self, call: Call) -> str: ...

    @abstractmethod
    def rule(self, rules: Rules, tool: Tool) -> str: ...

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, *self.other_openers)))

    @property
    def literals(self) -> list[str]:
        return [*(value for value in vars(self).values() if isinstance(value, str)), *self.other_openers]

    def begins_bare(self, reader: Reader) -> Reading[bool]:
        for start in self.bare_starts:
            if (yield from reader.sees(start)):
                return True
        return False

    def write_all(self, calls: Sequence[Call], text: str = "") -> str:
        written = self.between.join(self.write(call) + self.close for call in calls)
        return (text and text + self.lead) + self.opener + self.first + written + self.last

    def rule_after_opener(self, rules: Rules, tools: Sequence[Tool], is_parallel: bool) -> str:
        call = f"{rules.either(self.rule(rules, tool) for tool in tools)} {rules.literal(self.close)}"
        more = f"({rules.literal(self.between)} {call})*" if is_parallel and self.is_parallel else ""
        return rules.rule(f"{rules.literal(self.first)} {call} {more} {rules.literal(self.last)}")


def read_name(reader: Reader) -> Reading[str]:
    yield from reader.run(SPACE)
    if not (name := (yield from reader.run(NAME))):
        raise MalformedCall
    return name
