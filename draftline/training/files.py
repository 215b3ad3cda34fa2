"""Writes files so that an interruption leaves either the old one or the new."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from draftline.errors import SetupError


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {folder}: {error.strerror}") from error
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.unlink(missing_ok=True)
    unfinished.touch()
    usual_mode = unfinished.stat().st_mode
    yield unfinished
    if unfinished.stat().st_mode != usual_mode:  # safetensors puts a file here that only its owner may read.
        unfinished.chmod(usual_mode)
    unfinished.replace(path)
