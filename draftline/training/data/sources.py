"""The user's prompts and images, and which of them are held out."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from draftline.errors import SetupError
from draftline.record_files import record_lines
from draftline.textfiles import first_line, read_json_records, read_lines, require_file
from draftline.training.data.chat_rows import Chat, chat_request, is_chat_row, read_chat
from draftline.training.data.tables import table_prompts
from draftline.training.files import make_folder, replacing

HELD_OUT_ONE_IN = 40
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"),
}
_JSON_START = re.compile(r'(\[\s*)?\{\s*("|$)|\[$')


class PromptFile:
    """Read anew for each pass. The split goes by text, so copies of a prompt fall on one side."""

    def __init__(self, path: Path) -> None:
        self._path = require_file(path)
        self._held_out_bucket = self._bucket(next(iter(self), ""))
        self.count = self.chats = self.chats_with_images = self.skipped = trainable = 0
        digest = xxhash.xxh3_64()
        for prompt in self._read():
            if prompt is None:
                self.skipped += 1
                continue
            self.count += 1
            trainable += not self.is_held_out(prompt)
            if isinstance(prompt, Chat):
                self.chats += 1
                self.chats_with_images += bool(prompt.images)
                prompt = json.dumps(
                    [prompt.messages, prompt.tools, prompt.variables, *map(self._image_name, prompt.images)]
                )
            digest.update(prompt.encode(errors="replace"))
        self.digest = digest.hexdigest()
        if not self.count:
            raise SetupError(f"{path} has no prompts")
        if not trainable:
            raise SetupError(f"{path} has too few different prompts to hold some out and train on the rest")

    def __iter__(self) -> Iterator[str | Chat]:
        return filter(None, self._read())

    def is_held_out(self, prompt: str | Chat) -> bool:
        """The first prompt always is, so that even a short file gets a score."""
        return self._bucket(prompt) == self._held_out_bucket

    def _read(self) -> Iterator[str | Chat | None]:
        """None for a chat in which no user speaks."""
        for origin, row in prompt_rows(self._path):
            if is_chat_row(row):
                yield read_chat(row, origin, self._path.parent) if chat_request(row, origin) else None
                continue
            prompt = row.get("prompt") if isinstance(row, dict) else row
            if not isinstance(prompt, str) or not prompt.strip():
                raise SetupError(f'{origin}: expected an object with a "prompt" text, "messages" or "conversations"')
            yield prompt

    def _bucket(self, prompt: str | Chat) -> int:
        if isinstance(prompt, Chat):  # Not by its start, which all chats of one application may share.
            prompt = self._image_name(prompt.images[-1]) if prompt.images else prompt.question
        return xxhash.xxh32_intdigest(prompt.encode(errors="replace")) % HELD_OUT_ONE_IN

    def _image_name(self, image: Path | str) -> str:
        """The same from any working directory."""
        return image if isinstance(image, str) else os.path.relpath(image, self._path.parent)


def copy_record(record: Path, data_folder: Path) -> Path:
    """A server's record grows and loses its start, so each run reads the copy that the first one made."""
    copy = data_folder / "record.jsonl"
    if copy.exists():
        print(f"using the copy of the record in {data_folder}; for newer requests, choose another --data", flush=True)
        return copy
    if not next(record_lines(record), None):
        raise SetupError(f"{record} is a folder, but holds no record of requests that this user may read")
    if any(path.stem != copy.name for path in make_folder(data_folder).iterdir()):
        raise SetupError(f"{data_folder} holds other files; give a record a new folder with --data")
    data_folder.chmod(0o700)  # The answers hold users' text too.
    with replacing(copy) as path, path.open("wb") as file:
        file.writelines(line for _, line in record_lines(record))
    return copy


def prompt_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields (where it stands, row): a JSON value, or the text of a line or of a table's cell."""
    suffix = require_file(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        return ((f"{path}, prompt {number}", text) for number, text in enumerate(table_prompts(path), start=1))
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_START.match(first_line(path)):
        return read_json_records(path)
    lines = enumerate(map(str.strip, read_lines(path)), start=1)
    return ((f"{path}, line {number}", text) for number, text in lines if text)


def find_images(paths: Iterable[Path]) -> tuple[Path, ...]:
    """A folder gives the files with an image's suffix. A file that is named is taken whatever its suffix."""
    images: list[Path] = []
    for path in paths:
        if not path.exists():
            raise SetupError(f"found no images at {path}, which does not exist")
        found = [path] if path.is_file() else sorted(_images_below(path))
        if not found:
            raise SetupError(f"found no images at {path}")
        images += [file.resolve() for file in found]
    return tuple(images)


def _images_below(top: Path) -> Iterator[Path]:
    """Follows links, and leaves out what is hidden: thumbnails and notebooks' copies would leak held-out images."""

    def refuse(error: OSError) -> None:
        raise SetupError(f"cannot list {error.filename}: {error.strerror}") from error

    seen = set()
    for name, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        seen.add(Path(name).resolve())
        folders[:] = [each for each in folders if not each.startswith(".") and Path(name, each).resolve() not in seen]
        paths = (Path(name, file) for file in files if not file.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in _IMAGE_SUFFIXES and path.is_file())


def split_images(images: tuple[Path, ...]) -> tuple[list[Path], list[Path]]:
    """Those to train on, repeats kept, and those held out."""
    held_out = sorted(set(images))[1::HELD_OUT_ONE_IN]
    excluded = set(held_out)
    return [image for image in images if image not in excluded], held_out
