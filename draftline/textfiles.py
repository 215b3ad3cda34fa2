"""Reads text files as editors and shells save them."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from draftline.errors import SetupError

_JSON_ERRORS = (ValueError, RecursionError)
"""Besides bad syntax, Python refuses an integer of thousands of digits, and nesting as deep."""


def open_text(path: Path) -> TextIO:
    """Opens UTF-8 or UTF-16, with or without a byte order mark, with any line ending."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    # Peeks, because a pipe cannot be opened twice.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        try:
            # Files joined with `cat` have a byte order mark at each seam.
            yield from (line.removeprefix("\ufeff") for line in file)
        except UnicodeError as error:
            raise SetupError(f"{path} is neither UTF-8 nor UTF-16; save it as UTF-8 ({error})") from error


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def require_file(path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise SetupError(f"{path} is read more than once, so it must be a file, not a pipe or a folder")
    return path


def first_line(path: Path) -> str:
    """The first that is not blank, stripped."""
    return next(filter(None, map(str.strip, read_lines(path))), "")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise _bad_json(f"{path}, line {error.lineno}", error) from error
    except _JSON_ERRORS as error:
        raise _bad_json(str(path), error) from error


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields (line number, value) for each line that is not blank."""
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        try:
            yield number, json.loads(line)
        except _JSON_ERRORS as error:
            raise _bad_json(f"{path}, line {number}", error) from error


def read_json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields (where it stands, value) from JSON lines, an array, or indented objects. Only lines are streamed."""
    start = first_line(require_file(path))
    if start.startswith("["):
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(read_json(path), start=1))
    elif start == "{":
        yield from _indented_objects(path)
    else:
        yield from ((f"{path}, line {number}", row) for number, row in read_json_lines(path))


def _indented_objects(path: Path) -> Iterator[tuple[str, Any]]:
    """What `jq .` makes of JSON lines."""
    decoder, text, end, number = json.JSONDecoder(), read_text(path).rstrip(), 0, 1
    while end < len(text):
        start = next(at for at in range(end, len(text)) if not text[at].isspace())
        try:
            row, end = decoder.raw_decode(text, start)
        except _JSON_ERRORS as error:
            raise _bad_json(f"{path}, row {number}", error) from error
        yield f"{path}, row {number}", row
        number += 1


def _bad_json(origin: str, error: Exception) -> SetupError:
    return SetupError(f"{origin}: not valid JSON: {error.msg if isinstance(error, json.JSONDecodeError) else error}")
