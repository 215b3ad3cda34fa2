"""Answers on disk. A shard is a file of token ids and a table that cuts it into prompts with their answers."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from draftline.training.files import make_folder, replacing

NO_PREFIX = -1
_ENTRY = np.dtype([("start", "i8"), ("length", "i4"), ("prompt_length", "i4"), ("scene", "i4"), ("is_held_out", "?")])


class Answer(NamedTuple):
    ids: np.ndarray
    """The prompt's, then the answer's."""
    prompt_length: int
    prefix: int
    is_held_out: bool


class Shards:
    def __init__(self, data_folder: Path) -> None:
        self._folder = make_folder(data_folder / "answers")
        self._ids = lru_cache(maxsize=128)(lambda name: np.load(self._folder / f"{name}.ids", mmap_mode="r"))

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.table"))

    def table(self, name: str) -> np.ndarray:
        return np.load(self._folder / f"{name}.table")

    def read(self, name: str, entries: np.ndarray) -> list[Answer]:
        ids = np.asarray(self._ids(name))
        return [Answer(ids[start : start + length], *facts) for start, length, *facts in entries.tolist()]

    def write(self, name: str, answers: Sequence[Answer]) -> None:
        starts = np.cumsum([0, *(len(answer.ids) for answer in answers)])
        entries = [(start, len(answer.ids), *answer[1:]) for start, answer in zip(starts, answers, strict=False)]
        ids = np.concatenate([answer.ids for answer in answers]).astype(np.int32)
        for suffix, values in (("ids", ids), ("table", np.array(entries, dtype=_ENTRY))):
            with replacing(self._folder / f"{name}.{suffix}") as path, path.open("wb") as file:
                np.save(file, values)
