"""The user's prompts and images, and which of them are held out."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from draftline.errors import SetupError
from draftline.textfiles import read_json_lines, read_lines

HELD_OUT_ONE_IN = 40
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}


class PromptFile:
    """Read anew for each pass. The split goes by text, so copies of a prompt fall on one side."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._held_out_bucket = _bucket(next(iter(self), ""))
        self.count = trainable = 0
        digest = xxhash.xxh3_64()
        for prompt in self:
            self.count += 1
            trainable += not self.is_held_out(prompt)
            digest.update(prompt.encode(errors="replace"))
        self.digest = digest.hexdigest()
        if not trainable:
            raise SetupError(f"{path} has too few different prompts to hold some out and train on the rest")

    def __iter__(self) -> Iterator[str]:
        lines = (line.strip() for line in read_lines(self._path) if line.strip())
        if self._path.suffix != ".jsonl" and not next(iter(read_lines(self._path)), "").startswith('{"'):
            yield from lines
            return
        for number, record in read_json_lines(self._path):
            prompt = record.get("prompt") if isinstance(record, dict) else None
            if not isinstance(prompt, str) or not prompt.strip():
                raise SetupError(f'{self._path}, line {number}: expected an object with a "prompt" text')
            yield prompt

    def is_held_out(self, prompt: str) -> bool:
        """The first prompt always is, so that even a short file gets a score."""
        return _bucket(prompt) == self._held_out_bucket


def find_images(paths: Iterable[Path]) -> tuple[Path, ...]:
    images: list[Path] = []
    for path in paths:
        candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
        found = [
            file.resolve()
            for file in candidates
            if file.suffix.lower() in _IMAGE_SUFFIXES and file.is_file() and not file.name.startswith(".")
        ]
        if not found:
            raise SetupError(f"found no images at {path}")
        images += found
    return tuple(images)


def split_images(images: tuple[Path, ...]) -> tuple[list[Path], list[Path]]:
    """Those to train on, repeats kept, and those held out."""
    held_out = sorted(set(images))[1::HELD_OUT_ONE_IN]
    excluded = set(held_out)
    return [image for image in images if image not in excluded], held_out


def _bucket(prompt: str) -> int:
    return xxhash.xxh32_intdigest(prompt.encode(errors="replace")) % HELD_OUT_ONE_IN
