"""Tells whether files have changed, without reading them."""

from contextlib import suppress
from pathlib import Path


def stamp_files(*files: Path) -> str:
    """Changes whenever one of them is written, replaced, added or removed. Empty if none exists."""
    marks = []
    for file in files:
        with suppress(OSError):  # A file may go at any time.
            status = file.stat()
            marks.append(f"{file.name} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return "\n".join(marks)
