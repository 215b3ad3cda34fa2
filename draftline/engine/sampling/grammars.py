"""Turns a guide into llguidance's matcher, within limits."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import llguidance

from draftline.chat.json_values import children, has_more_containers
from draftline.chat.schemas import resolve
from draftline.engine.request import Guide
from draftline.engine.sampling.grammar_trials import GrammarTrials, TrialFailed
from draftline.errors import InvalidRequest

MAX_SCHEMA_DEPTH = 256
"""Levels of JSON, with each `$ref` followed. llguidance recurses through them on the thread's stack."""
MAX_SCHEMA_VALUES = 2**17
MAX_GRAMMAR_BYTES = 16 * 2**20
MAX_EBNF_RULES = 10_000
"""About as many as the simplest grammar can have and still be converted in time."""
GUIDE_LABEL = "guided_decoding_guide"

_KINDS = ("json", "json_schema", "regex", "ebnf_grammar")
_LONGEST_REASON = 1000
_SPACED = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
"""Room for a line break and deep indentation, but not for a model that would write whitespace for ever."""
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As templates write arguments, so that a call sent back as history has the same ids."""


class Part(NamedTuple):
    name: str
    """As the grammar names it, after `@`."""
    label: str
    """As an error names it."""
    guide: Guide
    is_compact: bool = False


@dataclass(frozen=True)
class ComposedGuide(Guide):
    """A Lark grammar of our own, which names other guides."""

    parts: tuple[Part, ...] = ()


class MatcherMaker:
    """Thread-safe."""

    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        self._trials = GrammarTrials()

    def make(self, guide: Guide, cache_salt: str) -> Any:
        is_composed = isinstance(guide, ComposedGuide)
        parts = guide.parts if isinstance(guide, ComposedGuide) else (Part("guide", GUIDE_LABEL, guide),)
        own = [{"name": "chat", "lark_grammar": guide.text}] * is_composed
        try:
            return self._matcher([*own, *map(_grammar, parts)], cache_salt)
        except TrialFailed as error:
            raise InvalidRequest(f"{'the grammar for this chat' if is_composed else GUIDE_LABEL} {error}") from error
        except InvalidRequest:
            raise
        except ValueError as error:
            if not is_composed:
                raise _invalid(parts[0], error) from error
            for part in parts:
                self._check(part, cache_salt)
            raise InvalidRequest(f"the schemas in tools cannot be enforced: {_reason(error)}") from error

    def _check(self, part: Part, cache_salt: str) -> None:
        try:
            self._matcher([_grammar(part)], cache_salt)
        except (ValueError, TrialFailed) as error:
            raise _invalid(part, error) from error

    def _matcher(self, grammars: list[dict[str, Any]], cache_salt: str) -> Any:
        if len(text := json.dumps({"grammars": grammars})) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"a guide's grammar may take {MAX_GRAMMAR_BYTES} bytes, got {len(text)}")
        matcher = llguidance.LLMatcher(self._vocabulary, self._trials.run(text, cache_salt), log_level=0)
        if problem := matcher.get_error():
            raise ValueError(problem)
        return matcher


def check_schema(schema: Any, label: str) -> None:
    heights: dict[int, int] = {}
    values = 0

    def height(node: Any, depth: int) -> int:
        nonlocal values
        if not isinstance(node, dict | list):
            return 0
        if id(node) not in heights and depth < MAX_SCHEMA_DEPTH:
            heights[id(node)] = 0  # A reference back to it ends here.
            if (values := values + len(node)) > MAX_SCHEMA_VALUES:
                raise _too_large(label)
            target = resolve(node.get("$ref"), schema) if isinstance(node, dict) else None
            below = 0
            for child in (target, *children(node)):
                below = max(below, height(child, depth + 1))
            heights[id(node)] = below + 1
        if depth + heights.get(id(node), 1) > MAX_SCHEMA_DEPTH:
            raise InvalidRequest(f"{label} is more than {MAX_SCHEMA_DEPTH} levels deep, with each $ref followed")
        return heights[id(node)]

    height(schema, 0)


def _too_large(label: str) -> InvalidRequest:
    return InvalidRequest(f"{label} has more than {MAX_SCHEMA_VALUES} JSON values")


def _invalid(part: Part, error: Exception) -> InvalidRequest:
    kind = "strict schema" if part.guide.strict and part.guide.kind == "json_schema" else part.guide.kind
    return InvalidRequest(f"{part.label} is not a valid {kind}: {_reason(error)}")


def _reason(error: Exception) -> str:
    if "symbols.len() <" in str(error):  # llguidance has only an assertion for this limit.
        return "the grammar needs more than 65,525 symbols"
    return " ".join(str(error)[:_LONGEST_REASON].split())


def _grammar(part: Part) -> dict[str, Any]:
    guide = part.guide
    if guide.kind not in _KINDS:
        raise InvalidRequest(f"guided_decoding_guide_type must be one of {', '.join(_KINDS)}, got {guide.kind!r}")
    try:
        if guide.kind == "regex":
            body = {"lark_grammar": f"start: /{llguidance.regex_to_lark(guide.text, '')}/"}
        elif guide.kind == "ebnf_grammar":
            if (rules := guide.text.count("::=")) > MAX_EBNF_RULES:
                raise InvalidRequest(f"{part.label} may have {MAX_EBNF_RULES} rules, got {rules}")
            body = {"ebnf": guide.text}
        else:
            body = {"json_schema": _schema(part)}
    except InvalidRequest:
        raise
    except (ValueError, RecursionError) as error:
        raise _invalid(part, error) from error
    return {"name": part.name} | body


def _schema(part: Part) -> Any:
    if has_more_containers(part.guide.text, MAX_SCHEMA_VALUES + 1):
        raise _too_large(part.label)
    schema = {"type": "object"} if part.guide.kind == "json" else json.loads(part.guide.text)
    schema = {} if schema is True else schema
    if not isinstance(schema, dict) or not isinstance(given := schema.get("x-guidance", {}), dict):
        raise ValueError("it must be a JSON object")
    check_schema(schema, part.label)
    if part.is_compact:
        options: dict[str, Any] = _COMPACT
    else:
        options = given if given.get("whitespace_flexible") is False else _SPACED | given
    return schema | {"x-guidance": options | {"lenient": not part.guide.strict}}
