"""Reads text files as editors and shells save them."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from draftline.errors import SetupError


def open_text(path: Path) -> TextIO:
    """Opens UTF-8 or UTF-16, with or without a byte order mark, with any line ending."""
    try:
        with path.open("rb") as file:
            start = file.read(2)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return path.open(encoding="utf-16")
    if b"\0" in start:
        return path.open(encoding="utf-16-be" if start[0] == 0 else "utf-16-le")
    return path.open(encoding="utf-8-sig")


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        try:
            yield from file
        except UnicodeError as error:
            raise SetupError(f"{path} is neither UTF-8 nor UTF-16; save it as UTF-8 ({error})") from error


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields (line number, value) for each line that is not blank."""
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise SetupError(f"{path}, line {number}: not valid JSON: {error.msg}") from error
