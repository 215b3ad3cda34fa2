"""Small helpers for JSON that a client or a model wrote."""

import json
from typing import Any


def to_json(value: Any) -> str:
    """Spaced as chat templates write it. A lone surrogate stays an escape, so that the text can be encoded."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def is_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [child for item in level for child in children(item)]
    return any(isinstance(item, dict | list) for item in level)


def children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
