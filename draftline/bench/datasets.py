"""Reads data sets of several layouts into conversations."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.errors import SetupError
from draftline.textfiles import read_json_records
from draftline.training.data.sources import find_images

_TOKENS_PER_WORD = 1.3
"""TensorRT-LLM's estimate, kept so that its data sets give the same requests here."""
_QUESTIONS = (
    "Describe this image in detail.",
    "What is the main subject here, and what surrounds it?",
    "List the things you can see, one per line.",
    "Write a caption for this image, then explain why it fits.",
    "Is there any text in this image? Say what it reads and what it is for.",
    "Describe the colours and the layout to someone who cannot see them.",
    "Write a short story inspired by this image.",
    "Where might this come from? Give your reasons.",
)


@dataclass(frozen=True)
class Conversation:
    origin: str
    turns: tuple[str, ...]
    images: tuple[bytes, ...] = ()
    """They belong to the first turn."""
    is_raw: bool = False
    """Sent without the chat template."""
    max_tokens: int | None = None


def load_conversations(paths: Sequence[Path], limit: int | None, max_input_len: int | None) -> list[Conversation]:
    """`limit` takes rows evenly from each path, since data sets tend to be sorted by kind."""
    conversations = []
    for path in paths:
        rows = list(_image_rows(path) if path.is_dir() else read_json_records(path))
        if not rows:
            raise SetupError(f"{path} has no rows")
        count = min(limit or len(rows), len(rows))
        chosen = (rows[index * len(rows) // count] for index in range(count))
        conversations += [_conversation(row, origin, path.parent) for origin, row in chosen]
    if max_input_len:
        conversations = [item for item in conversations if _estimated_tokens(item.turns[0]) <= max_input_len]
        if not conversations:
            raise SetupError(f"every prompt is longer than --max-input-len ({max_input_len})")
    return conversations


def _image_rows(folder: Path) -> Iterator[tuple[str, Any]]:
    for index, image in enumerate(find_images([folder])):
        yield image.name, {"prompt": _QUESTIONS[index % len(_QUESTIONS)], "image": str(image)}


def _conversation(row: Any, origin: str, folder: Path) -> Conversation:
    match row:
        case {"turns": [_, *_] as turns} if all(isinstance(turn, str) for turn in turns):
            return Conversation(origin, tuple(turns), _images(row, origin, folder))
        case {"prompt": str(text)} | {"question": str(text)}:
            return Conversation(origin, (text,), _images(row, origin, folder))
        case {"input": str(text), "instruction": str(instruction), "output": str(output)}:
            prompt, images = f"{text} {instruction}", _images(row, origin, folder)
            return Conversation(origin, (prompt,), images, is_raw=True, max_tokens=_estimated_tokens(output))
    raise SetupError(
        f'{origin}: expected an object with "turns" (a list of texts), "prompt", "question", '
        f'or "input", "instruction" and "output"; got {json.dumps(row):.80}'
    )


def _images(row: dict[str, Any], origin: str, folder: Path) -> tuple[bytes, ...]:
    given = row.get("images") or row.get("image") or []
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) for name in names):
        raise SetupError(f"{origin}: images must be paths, got {json.dumps(given):.80}")
    try:
        return tuple((folder / name).read_bytes() for name in names)
    except OSError as error:
        raise SetupError(f"{origin}: cannot read image {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise SetupError(f"{origin}: images must be paths, got {json.dumps(given):.80}") from error


def _estimated_tokens(text: str) -> int:
    return int(_TOKENS_PER_WORD * len(text.split(" ")))
