"""Formats whose arguments are JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftline.chat.formats.base import Call, CallFormat, read_name
from draftline.chat.json_values import to_json
from draftline.chat.options import NAME, Tool
from draftline.chat.reader import MalformedCall, Reader, Reading, load_json
from draftline.chat.rules import Rules

_MOST_OPEN_SCHEMAS = 32
"""Until the name comes, llguidance follows every tool's schema at once, and it has a limit on that."""


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    """`{"name": "add", "arguments": {"a": 1}}`"""

    key: str = "arguments"
    is_name_last: bool = False

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[list[Call]]:
        value = yield from reader.json()
        return [self._call(item) for item in (value if value and isinstance(value, list) else [value])]

    def write(self, call: Call) -> str:
        name, arguments = {"name": call.name}, {self.key: call.arguments}
        return to_json(arguments | name if self.is_name_last else name | arguments)

    def rule(self, rules: Rules, tool: Tool) -> str:
        head, _, tail = self.write(Call(tool.name, {})).partition("{}")
        return f"{rules.json_text(head)} {rules.arguments(tool)} {rules.json_text(tail)}"

    def rule_after_opener(self, rules: Rules, tools: Sequence[Tool], is_parallel: bool) -> str:
        calls = replace(self, is_name_last=False) if len(tools) > _MOST_OPEN_SCHEMAS else self
        return CallFormat.rule_after_opener(calls, rules, tools, is_parallel)

    def _call(self, value: Any) -> Call:
        match value:
            case {"name": str(name)} if name and NAME.fullmatch(name):
                # Arguments under any other key would be lost.
                keys = value.keys() - {"name", "type", "id"}
                if len(keys) <= 1 and keys <= {"arguments", "parameters"}:
                    return Call(name, _arguments(value[keys.pop()] if keys else {}))
        raise MalformedCall


@dataclass(frozen=True, kw_only=True)
class NamedCalls(CallFormat):
    """The name, `name_end`, and the arguments."""

    name_end: str
    id_marker: str = ""
    """May follow the name, with an id of the model's choosing."""

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[list[Call]]:
        name = yield from read_name(reader)
        if self.id_marker and (yield from reader.accept(self.id_marker)):
            yield from read_name(reader)
        yield from reader.expect(self.name_end)
        return [Call(name, _arguments((yield from reader.json())))]

    def write(self, call: Call) -> str:
        return call.name + self.name_end + to_json(call.arguments)

    def rule(self, rules: Rules, tool: Tool) -> str:
        return f"{rules.literal(tool.name + self.name_end)} {rules.arguments(tool)}"


def _arguments(value: Any) -> dict[str, Any]:
    if isinstance(value, str):  # Models that learnt from OpenAI's traffic encode them twice.
        value = load_json(value)
    if not isinstance(value, dict):
        raise MalformedCall
    return value
