"""Small helpers for JSON that a client or a model wrote."""

import json
from typing import Any

from draftline.config.limits import Limits
from draftline.errors import InvalidRequest


def to_json(value: Any) -> str:
    """Spaced as chat templates write it. A lone surrogate stays an escape, so that the text can be encoded."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


class JsonBudget:
    """Bounds the nesting of each value that it is given, and their size together. A template visits every value."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._count = 0

    def spend(self, value: Any, name: str) -> None:
        level, most = [value], self._limits.max_json_values
        for _ in range(self._limits.max_message_depth + 1):
            if not (containers := [item for item in level if isinstance(item, dict | list)]):
                return
            self._count += sum(map(len, containers))
            if self._count > most:
                raise InvalidRequest(f"{name} brings more JSON values than limits.max_json_values ({most})")
            level = [child for item in containers for child in children(item)]
        raise self.too_deep(name)

    def too_deep(self, name: str) -> InvalidRequest:
        depth = self._limits.max_message_depth
        return InvalidRequest(f"{name} is nested deeper than limits.max_message_depth ({depth})")


def children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
