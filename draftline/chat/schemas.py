"""Reads JSON schemas, for the formats whose arguments are not JSON."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

CLASH = "x-clash"
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
CONSTRAINTS = frozenset(
    """$ref allOf anyOf oneOf not if then else const enum type multipleOf minimum maximum exclusiveMinimum
    exclusiveMaximum minLength maxLength pattern format items prefixItems additionalItems unevaluatedItems contains
    minContains maxContains minItems maxItems uniqueItems properties required additionalProperties patternProperties
    unevaluatedProperties propertyNames minProperties maxProperties dependencies dependentRequired
    dependentSchemas""".split()  # noqa: SIM905
)
"""The keywords that rule values out. Others only describe."""


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def resolve(reference: Any, root: Any) -> Any:
    """What a `$ref` points at within the schema, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = root[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(root) else None
        else:
            root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema as alternatives, each of one `type` or of none. What cannot be taken apart stays in them."""
    found, pending, followed = [], [schema], set()
    while pending:
        match schema := pending.pop():
            case {"$ref": str(reference)} if (target := resolve(reference, root)) is not None:
                if reference not in followed:
                    followed.add(reference)
                    pending.append(_both(schema, "$ref", target))
            case {"allOf": [only]}:
                pending.append(_both(schema, "allOf", only))
            case {"anyOf": list(options)} | {"oneOf": list(options)}:
                keyword = "anyOf" if schema.get("anyOf") is options else "oneOf"
                pending += [_both(schema, keyword, option) for option in reversed(options)]
            case {"const": value}:
                found.append({"type": kind_of(value), "const": value})
            case {"enum": list(values)}:
                found += [{"type": kind_of(value), "const": value} for value in values]
            case {"type": list(kinds)}:
                pending += [schema | {"type": str(kind)} for kind in reversed(kinds)]
            case dict():
                found.append(schema | {"type": str(schema.get("type", "object" if "properties" in schema else ""))})
            case True:
                found.append({"type": ""})
    return found


def properties(schema: Schema) -> Schema:
    return given if isinstance(given := schema.get("properties"), dict) else {}


def _both(outer: Schema, keyword: str, inner: Any) -> Any:
    """`inner`, with the keywords that stand beside it. One that both set is noted as a clash."""
    if not isinstance(inner, dict):
        return inner
    beside = {key: value for key, value in outer.items() if key != keyword and (key in CONSTRAINTS or key == CLASH)}
    clashes = [key for key in beside if inner.get(key, beside[key]) != beside[key]]
    return beside | inner | ({CLASH: f"{clashes[0]} beside {keyword}"} if clashes else {})
