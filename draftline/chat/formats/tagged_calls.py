"""Formats that put each argument between tags: a string as it is, and any other value as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftline.chat.formats.base import Call, CallFormat, read_name
from draftline.chat.json_values import to_json
from draftline.chat.options import Tool
from draftline.chat.reader import MalformedCall, Reader, Reading, load_json
from draftline.chat.rules import ANY_TEXT, Rules, alternatives, bare_string, check_keywords, members, quoted
from draftline.chat.schemas import CLASH, Schema, branches, kind_of, properties

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_LOOKS_LIKE = {
    "integer": r"/\s*-?[0-9][0-9.eE+-]*\s*/",
    "number": r"/\s*-?[0-9][0-9.eE+-]*\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallFormat):
    """NAME, name_end, then for each argument: key_open, KEY, key_end, value_open, padding, VALUE, padding,
    value_end, gap. Then `end`."""

    name_end: str
    key_open: str
    key_end: str
    value_open: str = ""
    json_open: str = ""
    """Stands for `value_open` where the value is no string. Without it, only the schema tells 1 from "1"."""
    padding: str = ""
    value_end: str
    gap: str = ""
    end: str

    def read(self, reader: Reader, tools: Mapping[str, Tool]) -> Reading[list[Call]]:
        name = yield from read_name(reader)
        yield from reader.expect(self.name_end)
        root = tools[name].parameters if name in tools else {}
        arguments = {}
        while not (yield from reader.accept(self.end)):
            yield from reader.expect(self.key_open)
            key = reader.markers.spell((yield from reader.until(self.key_end)))
            is_json = self.json_open and (yield from reader.accept(self.json_open))
            if not is_json:
                yield from reader.expect(self.value_open)
            text = yield from self._read_value(reader)
            if self.json_open:
                arguments[key] = load_json(text) if is_json else text
            else:
                arguments[key] = _typed(text, _branches_of(key, root))
        return [Call(name, arguments)]

    def _read_value(self, reader: Reader) -> Reading[str]:
        """A value may hold its own end tag: only the one before another argument or the call's end counts."""
        parts = [(yield from reader.until(self.value_end))]
        while not ((yield from reader.sees(self.key_open)) or (yield from reader.sees(self.end))):
            parts.append((yield from reader.until(self.value_end)))
        text = self.value_end.join(parts)
        if reader.markers.mark(self.end + self.close + self.between) in text:
            raise MalformedCall  # The model left the value open and went on to its next call.
        return reader.markers.spell(text).removeprefix(self.padding).removesuffix(self.padding)

    def write(self, call: Call) -> str:
        def argument(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else to_json(value)
            return self._head(key, isinstance(value, str)) + text + self.padding + self.value_end + self.gap

        return call.name + self.name_end + "".join(argument(*item) for item in call.arguments.items()) + self.end

    def rule(self, rules: Rules, tool: Tool) -> str:
        bodies = rules.either(self._arguments(rules, each, tool) for each in alternatives(tool.parameters, tool))
        return f"{rules.literal(tool.name + self.name_end)} {bodies} {rules.literal(self.end)}"

    def _arguments(self, rules: Rules, schema: Schema, tool: Tool) -> str:
        check_keywords(schema, tool)
        listed = members(schema, tool)
        if not listed and (others := schema.get("additionalProperties", "properties" not in schema)) is not False:
            return f"{self._argument(rules, None, others or True, tool)}*"
        return " ".join(self._argument(rules, key, value, tool) + "?" * (not is_due) for key, value, is_due in listed)

    def _argument(self, rules: Rules, key: str | None, schema: Any, tool: Tool) -> str:
        """With no key, any will do."""

        def head(is_string: bool) -> str:
            if key is not None:
                return rules.literal(self._head(key, is_string))
            before, _, after = self._head("\0", is_string).partition("\0")
            return rf"{rules.literal(before)} /[\w.-]+/ {rules.literal(after)}"

        options = alternatives(schema, tool)
        strings = [bare_string(option, tool) for option in options if option["type"] in ("string", "")]
        others = [option for option in options if option["type"] != "string" and (option["type"] or self.json_open)]
        values = []
        if strings:
            text = ANY_TEXT if ANY_TEXT in strings else " | ".join(strings)
            if not self.json_open and not all("const" in option for option in options):
                for pattern in sorted({_LOOKS_LIKE[each["type"]] for each in others if each["type"] in _LOOKS_LIKE}):
                    text = f"({text}) & ~{pattern}"  # It would be read as the other type, unchecked.
            values.append(f"{head(True)} {rules.until(self.value_end, text, self.padding)}")
        if others and not (strings and text == ANY_TEXT and not self.json_open):
            values.append(f"{head(False)} {self._others(rules, others, tool)}")
        return rules.rule(f"{rules.either(values)} {rules.literal(self.gap)}")

    def _others(self, rules: Rules, options: list[Schema], tool: Tool) -> str:
        """Values that are no strings, and their end tag."""
        words = [word for option in options for word in self._words(option)]
        schemas = [_plain(option, tool) for option in options if not self._words(option)]
        values = [rules.until(self.value_end, " | ".join(map(quoted, words)), self.padding)] if words else []
        if schemas:
            value = rules.json(schemas[0] if len(schemas) == 1 else {"anyOf": schemas}, tool)
            values.append(f"{value} {rules.literal(self.padding + self.value_end)}")
        return rules.either(values)

    def _words(self, schema: Schema) -> list[str]:
        """The spellings of a schema's few values, if it has few. Qwen's template writes them as Python does."""
        few = [value for value in _PYTHON_WORDS.values() if kind_of(value) == schema["type"]]
        values = [schema["const"]] if "const" in schema else few
        return [to_json(value) for value in values] + [str(value) for value in values if few and self.padding]

    def _head(self, key: str, is_string: bool) -> str:
        value_open = self.value_open if is_string else self.json_open or self.value_open
        return self.key_open + key + self.key_end + value_open + self.padding


def _plain(branch: Schema, tool: Tool) -> Schema:
    if CLASH in branch:
        check_keywords(branch, tool)
    return {key: value for key, value in branch.items() if key != "type" or value}


def _branches_of(key: str, root: Schema) -> list[Schema]:
    objects = branches(root, root)
    listed = [properties(each)[key] for each in objects if key in properties(each)]
    return branches({"anyOf": listed or [each.get("additionalProperties", True) for each in objects]}, root)


def _typed(text: str, options: list[Schema]) -> Any:
    """The text stays a string unless it spells a value of another type that the schema has."""
    kinds = {option["type"] for option in options}
    if kinds == {"string"} or any(option.get("const") == text for option in options):
        return text
    try:
        value = _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else load_json(text)
        to_json(value)
    except (ValueError, RecursionError):
        return text
    kind = kind_of(value)
    fits = kind in kinds or "" in kinds or "string" not in kinds or (kind == "integer" and "number" in kinds)
    return value if fits and kind != "string" else text
