"""A record of served requests on disk: a folder of JSON-lines files, of which the oldest make way for new ones."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from draftline.errors import SetupError

VERSION_KEY, VERSION = "draftline_record", 1
_FILES = 8
"""A full record is about this many, so it loses an eighth at a time."""


def record_files(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(f"record-{'[0-9]' * 20}.jsonl"))


def record_lines(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Yields (where it stands, line). A server may be writing the last line, or removing the first file."""
    for path in record_files(folder):
        try:
            with path.open("rb") as file:
                yield from ((f"{path}, line {n}", line) for n, line in enumerate(file, 1) if line.endswith(b"\n"))
        except FileNotFoundError:
            continue
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from error


def record_rows(folder: Path) -> Iterator[tuple[str, Any]]:
    for origin, line in record_lines(folder):
        try:
            yield origin, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{origin}: not valid JSON") from error


def check_version(row: dict[str, Any], origin: str) -> None:
    if (version := row.get(VERSION_KEY, VERSION)) != VERSION:
        raise SetupError(f"{origin}: a record of version {version!r:.20}; this Draftline reads {VERSION}")


def _open_private(path: Path) -> BinaryIO:
    return open(path, "ab", opener=partial(os.open, mode=0o600))


class RecordWriter:
    """For one thread. It keeps no file open, so files may be moved or removed at any time."""

    def __init__(self, folder: Path, most_bytes: int, writers: int = 1) -> None:
        """`writers` share the folder and its bound, each with a file of its own."""
        self._writers = writers
        self._folder, self._most_bytes, self._file_bytes = folder, most_bytes, most_bytes // _FILES
        self._path = self._next_path()

    def append(self, row: dict[str, Any]) -> None:
        line = json.dumps({VERSION_KEY: VERSION} | row).encode() + b"\n"
        if len(line) > self._file_bytes:
            raise ValueError(f"a request of {len(line):,} bytes is above an eighth of speculation.record_gib")
        size = self._path.stat().st_size if (exists := self._path.exists()) else 0
        if not exists or size + len(line) > self._file_bytes:
            self._path, size = self._next_path(), 0
        try:
            with _open_private(self._path) as file:
                file.write(line)
        except OSError:  # A full disk must not leave half a line for the next to join.
            with suppress(OSError):
                os.truncate(self._path, size)
            raise

    def _next_path(self) -> Path:
        """Makes room for a whole file for each writer."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        kept = self._file_bytes * self._writers
        for path in reversed(record_files(self._folder)):
            with suppress(FileNotFoundError):  # Another writer may be making room too.
                kept += path.stat().st_size
                if kept > self._most_bytes:
                    path.unlink()
        return self._folder / f"record-{time.time_ns():020}.jsonl"
