"""Reads the settings file and lays flags over it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from draftline.config.settings import Settings
from draftline.errors import SetupError
from draftline.textfiles import read_text


def load_settings(path: Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """`overrides` has dotted names, such as `server.grpc_port`; a value of None overrides nothing."""
    try:
        values = tomllib.loads(read_text(path)) if path else {}
    except (ValueError, RecursionError) as error:  # Python limits the digits of an integer, and nesting.
        raise SetupError(f"{path} is not valid TOML: {error}") from error
    # Two steps, because the file's paths are relative to the file and a flag's to the working folder.
    values = _validate(values, path).model_dump(exclude_unset=True)
    for dotted_name, value in (overrides or {}).items():
        if value is not None:
            *tables, name = dotted_name.split(".")
            table = values
            for key in tables:
                table = table.setdefault(key, {})
                if not isinstance(table, dict):
                    raise SetupError(f"cannot set {dotted_name}: {key} is a value, not a table")
            table[name] = value
    return _validate(values, None)


def _validate(values: dict[str, Any], path: Path | None) -> Settings:
    try:
        return Settings.model_validate(values, context={"folder": path.parent if path else Path(), "top": Settings})
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] != "value_error":
            problem += f", got {first['input']!r}"
        parts = [str(path or ""), ".".join(map(str, first["loc"])), problem]
        raise SetupError(": ".join(filter(None, parts))) from error
