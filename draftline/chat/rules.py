"""Builds grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from draftline.chat.json_values import short
from draftline.chat.markers import SYMBOL, Markers
from draftline.chat.options import Tool
from draftline.chat.schemas import CLASH, CONSTRAINTS, Schema, branches, properties
from draftline.errors import InvalidRequest

ANY_TEXT = "/(?s:.*)/"
"""It takes no special token, and so no marker token and no end token."""

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_STRING_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z\d]+([.-][a-zA-Z\d]+)*",
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}
_WRITTEN_KEYWORDS = {
    *("type", "const"),
    *("minLength", "maxLength", "pattern", "format"),
    *("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("items", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
}


class Rules:
    """Each method returns an expression for use in further rules."""

    def __init__(self, markers: Markers, is_beside_json: bool = False) -> None:
        """`is_beside_json` says that an answer in JSON may begin just as a call does."""
        self._markers, self._is_beside_json = markers, is_beside_json
        self._lines: list[str] = []
        self._numbers = count()
        self._names: dict[tuple[str, str], str] = {}
        self.schemas: dict[str, tuple[Tool, str]] = {}
        """The JSON schemas that the rules name, each with its tool."""
        self.known: dict[Any, str] = {}
        """For a format to find a rule again, which a recursive schema needs."""

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body or quoted('')}")
        return name

    def rule(self, body: str, attribute: str = "") -> str:
        if (body, attribute) not in self._names:
            name = self._names[body, attribute] = self.new_name()
            self.define(f"{name}[{attribute}]" if attribute else name, body)
        return self._names[body, attribute]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            self._names[body, "terminal"] = self.define(self.new_name().upper(), body)
        return self._names[body, "terminal"]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(option or '""' for option in options))

    def literal(self, text: str) -> str:
        """A format's own text, whose markers are tokens where the vocabulary has them."""
        return self._marked(self._markers.mark(text))

    def json_text(self, text: str) -> str:
        """The lexer is greedy and never goes back, so two rules that begin alike must be cut alike."""
        return " ".join(map(quoted, re.findall(r'"[^"]*"|.', text) if self._is_beside_json else [text]))

    def without(self, literals: Iterable[str]) -> str:
        """A terminal for text that holds none of the literals, in which their first characters come nowhere else.

        Cut at those characters, it lets llguidance allow most of the vocabulary at once. A lazy rule, or one
        negation of the whole, makes each mask fifty times slower.
        """
        if not (spelled := [literal for literal in literals if not self._markers.has_token(literal)]):
            return ANY_TEXT
        firsts = re.escape("".join(sorted({literal[0] for literal in spelled})))
        banned = " | ".join(map(quoted, spelled))
        return f"/[^{firsts}]*/ (/[{firsts}][^{firsts}]*/ & ~(({banned}) {ANY_TEXT}))*"

    def until(self, literal: str, text: str = ANY_TEXT, padding: str = "") -> str:
        """Text that matches a terminal and does not hold the literal, then the padding and the literal."""
        free = self.without([literal])
        if text == ANY_TEXT:
            return self.after(free, literal)
        return self.after(text if free == ANY_TEXT else f"({text}) & ({free})", padding + literal)

    def after(self, text: str, literal: str) -> str:
        """The literal's beginning joins the terminal, which would otherwise swallow it."""
        head, *rest = SYMBOL.split(self._markers.mark(literal), maxsplit=1)
        return f"{self.terminal(f'({text}) {quoted(head)}')} {self._marked(''.join(rest))}"

    def json(self, schema: Any, tool: Tool) -> str:
        """A part of the tool's parameters, as JSON."""
        text = json.dumps(schema)
        if '"$ref"' in text:
            text = json.dumps(_moved(schema) | {"$defs": {"parameters": _moved(tool.parameters)}})
        name = self._names.setdefault((text, f"strict={tool.strict}"), self.new_name())
        self.schemas.setdefault(name, (tool, text))
        return f"@{name}"

    def arguments(self, tool: Tool) -> str:
        """Where the schema is silent on other keys, none are written."""
        schema = tool.parameters | {"type": "object"}
        if "properties" in schema and CONSTRAINTS.intersection(schema) <= {"type", "properties", "required"}:
            schema |= {
                "properties": {key: value for key, value, _ in members(schema, tool)},
                "additionalProperties": False,
            }
        name = self.new_name()
        self.schemas[name] = tool, json.dumps(schema)
        return f"@{name}"

    def _marked(self, marked: str) -> str:
        ids = self._markers.id_by_symbol
        return " ".join(f"<[{ids[part]}]>" if part in ids else quoted(part) for part in SYMBOL.split(marked) if part)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def alternatives(schema: Any, tool: Tool) -> list[Schema]:
    if not (found := branches(schema, tool.parameters)):
        raise InvalidRequest(f"the parameters of tool {tool.name} allow no value for {short(schema)}")
    return found


def check_keywords(schema: Schema, tool: Tool) -> None:
    """For a branch that is written as rules, not handed to llguidance as JSON."""
    if "$ref" in schema:
        raise InvalidRequest(f"the parameters of tool {tool.name} have no {short(schema['$ref'])} for a $ref")
    known = _WRITTEN_KEYWORDS if schema["type"] else {"type"}
    for keyword in sorted(CONSTRAINTS.intersection(schema) - known):
        cannot_enforce(keyword, tool)
    if CLASH in schema:
        cannot_enforce(schema[CLASH], tool)


def cannot_enforce(what: str, tool: Tool) -> None:
    if tool.strict:
        raise InvalidRequest(f"tool {tool.name} is strict, but {what} cannot be enforced in this model's format")


def members(schema: Schema, tool: Tool) -> list[tuple[str, Any, bool]]:
    """An object's keys, each with its schema and whether it is required."""
    required, others = _required(schema, tool), schema.get("additionalProperties", True)
    listed = properties(schema) | {key: others for key in required if key not in properties(schema)}
    return [(key, value, key in required) for key, value in listed.items() if value is not False or key in required]


def bare_string(schema: Schema, tool: Tool) -> str:
    """A terminal for a string that is written without JSON's quotes and escapes."""
    check_keywords(schema, tool)
    if "const" in schema:
        return quoted(schema["const"])
    patterns = []
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{times(*limits(schema, 'Length', tool))})")
    if (pattern := schema.get("pattern")) is not None:
        patterns.append(_anywhere(str(pattern)))
    if (name := str(schema.get("format"))) in _STRING_FORMATS:
        patterns.append(_STRING_FORMATS[name])
    elif "format" in schema:
        cannot_enforce(f"the format {name}", tool)
    return " & ".join(f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns) or ANY_TEXT


def limits(schema: Schema, noun: str, tool: Tool) -> tuple[int, int | None]:
    least, most = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
    if type(least) is not int or least < 0 or not (most is None or (type(most) is int and most >= least)):
        raise InvalidRequest(f"tool {tool.name} has min{noun} {short(least)} and max{noun} {short(most)}")
    return least, most


def times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _required(schema: Schema, tool: Tool) -> Collection[str]:
    keys = schema.get("required", [])
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise InvalidRequest(f"required must be a list of names in tool {tool.name}, got {short(keys)}")
    return dict.fromkeys(keys)


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of the string, unless it is anchored."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if re.search(r"(?<!\\)\$\Z", pattern) else "(?s:.*)"
    return f"{before}(?:{pattern.removeprefix('^')[: None if after else -1]}){after}"


def _moved(value: Any) -> Any:
    """With its references pointing at the parameters' new place."""
    if isinstance(value, list):
        return [_moved(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: f"#/$defs/parameters{item[1:]}" if key == "$ref" and str(item).startswith("#") else _moved(item)
        for key, item in value.items()
    }
