"""Gemma 4's calls, whose arguments are JSON with bare keys and a marker for the quote."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftline.chat.formats.base import Call, CallFormat, read_name
from draftline.chat.json_values import to_json
from draftline.chat.options import Tool
from draftline.chat.reader import SPACE, MalformedCall, Reader, Reading, load_json
from draftline.chat.rules import Rules, alternatives, bare_string, check_keywords, limits, members, quoted, times
from draftline.chat.schemas import Schema

_BARE_KEY = re.compile(r"[\w$@#./ -]*")
_WORD = re.compile(r"[\w.+-]*")
_DEEPEST = 64
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    """`add{a:1,unit:<|"|>cm<|"|>}`. The template sorts keys, so the grammar does."""

    quote: str

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[list[Call]]:
        name = yield from read_name(reader)
        if not (yield from reader.sees("{")):
            raise MalformedCall
        return [Call(name, (yield from self._read_value(reader, 0)))]

    def _read_value(self, reader: Reader, depth: int) -> Reading[Any]:
        if depth > _DEEPEST:
            raise MalformedCall
        if (yield from reader.accept(self.quote)):
            return reader.markers.spell((yield from reader.until(self.quote)))
        for opening, closing in ("[]", "{}"):
            if (yield from reader.accept(opening)):
                items: list[Any] = []
                while not (yield from reader.accept(closing)):
                    yield from reader.expect("," if items else "")
                    key = (yield from self._read_key(reader)) if opening == "{" else None
                    items.append((key, (yield from self._read_value(reader, depth + 1))))
                return dict(items) if opening == "{" else [value for _, value in items]
        yield from reader.run(SPACE)
        word = yield from reader.run(_WORD)
        return None if word == "None" else load_json(word)

    def _read_key(self, reader: Reader) -> Reading[str]:
        if (yield from reader.accept(self.quote)):
            key = reader.markers.spell((yield from reader.until(self.quote)))
        else:
            yield from reader.run(SPACE)
            key = (yield from reader.run(_BARE_KEY)).rstrip()
        yield from reader.expect(":")
        return key

    def write(self, call: Call) -> str:
        return call.name + self._value(call.arguments)

    def _value(self, value: Any) -> str:
        if isinstance(value, dict):
            return (
                "{" + ",".join(self._key(key) + self._value(value[key]) for key in sorted(value, key=str.lower)) + "}"
            )
        if isinstance(value, list):
            return f"[{','.join(map(self._value, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else to_json(value)

    def _key(self, key: str) -> str:
        return f"{key}:" if _BARE_KEY.fullmatch(key) and key == key.strip() else f"{self._value(key)}:"

    def rule(self, rules: Rules, tool: Tool) -> str:
        return f"{quoted(tool.name)} {self._rule(rules, tool.parameters | {'type': 'object'}, tool)}"

    def _rule(self, rules: Rules, schema: Any, tool: Tool) -> str:
        if (key := (tool.name, json.dumps(schema))) not in rules.known:
            rules.known[key] = rules.new_name()
            options = [self._branch(rules, option, tool) for option in alternatives(schema, tool)]
            rules.define(rules.known[key], " | ".join(options))
        return rules.known[key]

    def _branch(self, rules: Rules, schema: Schema, tool: Tool) -> str:
        check_keywords(schema, tool)
        match schema["type"]:
            case _ if "const" in schema:
                return rules.literal(self._value(schema["const"]))
            case "":
                return self._rule(rules, _ANY_VALUE, tool)
            case "string":
                return f"{rules.literal(self.quote)} {rules.until(self.quote, bare_string(schema, tool))}"
            case "array":
                return f'"[" {self._items(rules, schema, tool)} "]"'
            case "object":
                return f'"{{" {self._members(rules, schema, tool)} "}}"'
        return rules.json(schema, tool)

    def _items(self, rules: Rules, schema: Schema, tool: Tool) -> str:
        least, most = limits(schema, "Items", tool)
        if most == 0 or (items := schema.get("items", True)) is False:
            return ""
        item = self._rule(rules, items, tool)
        more = "" if most == 1 else f'("," {item}){times(max(least - 1, 0), most and most - 1)}'
        return f"({item} {more}){'' if least else '?'}"

    def _members(self, rules: Rules, schema: Schema, tool: Tool) -> str:
        listed = sorted(members(schema, tool), key=lambda member: member[0].lower())
        if not listed and (others := schema.get("additionalProperties", "properties" not in schema)) is not False:
            member = rf"/[\w.-]+:/ {self._rule(rules, others or True, tool)}"
            return f'({member} ("," {member})*)?'
        first = rest = ""  # The members from here on, with none before them and with some.
        for key, value, is_required in reversed(listed):
            member = f"{rules.literal(self._key(key))} {self._rule(rules, value, tool)}"
            first = rules.either([f"{member} {rest}"] + [first] * (not is_required))
            rest = rules.rule(f'("," {member}){"" if is_required else "?"} {rest}')
        return first
