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


def has_more_containers(text: str, most: int) -> bool:
    """Counts lists and objects without making them: a million of them would keep the GIL for a second."""
    if text.count("[") + text.count("{") <= most:
        return False
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return outside_strings.count("[") + outside_strings.count("{") > most


class JsonBudget:
    """Bounds the nesting of each value that it is given, and their size together. A template visits every value."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._count = 0

    def check_text(self, text: str, name: str) -> None:
        """Refuses, before it is parsed, JSON that `spend` would refuse for its lists and objects alone."""
        if has_more_containers(text, self._limits.max_json_values + 1):
            raise self._too_large(name)

    def spend(self, value: Any, name: str) -> None:
        level = [value]
        for _ in range(self._limits.max_message_depth + 1):
            if not (containers := [item for item in level if isinstance(item, dict | list)]):
                return
            self._count += sum(map(len, containers))
            if self._count > self._limits.max_json_values:
                raise self._too_large(name)
            level = [child for item in containers for child in children(item)]
        raise self.too_deep(name)

    def too_deep(self, name: str) -> InvalidRequest:
        depth = self._limits.max_message_depth
        return InvalidRequest(f"{name} is nested deeper than limits.max_message_depth ({depth})")

    def _too_large(self, name: str) -> InvalidRequest:
        most = self._limits.max_json_values
        return InvalidRequest(f"{name} brings more JSON values than limits.max_json_values ({most})")


def children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
