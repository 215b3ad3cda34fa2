"""Loads code that the operator's settings name. Nothing in a request may reach this module."""

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from draftline.errors import SetupError


def load_plugin(reference: str) -> Any:
    """Returns the object named by `package.module:name` or `path/to/file.py:name`."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise SetupError(f"expected module:name or file.py:name, got {reference!r}")
    try:
        module = _import_file(location) if location.endswith(".py") else importlib.import_module(location)
        return getattr(module, name)
    except Exception as error:  # Importing runs the operator's code.
        raise SetupError(f"cannot load {reference!r}: {type(error).__name__}: {error}") from error


@cache
def _import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"draftline_plugin_{Path(path).stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
