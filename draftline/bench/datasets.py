"""Reads data sets of several layouts into conversations."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from draftline.errors import SetupError
from draftline.record_files import record_files, record_rows
from draftline.training.data.chat_rows import Chat, Message, chat_request, image_paths, is_chat_row, read_chat, text_of
from draftline.training.data.sources import find_images, prompt_rows

Item = TypeVar("Item")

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
    images: tuple[bytes | str, ...] = ()
    """Files or URLs. They belong to the first turn."""
    is_raw: bool = False
    """Sent without the chat template."""
    max_tokens: int | None = None
    messages: tuple[Message, ...] = ()
    """A recorded chat, with a part for each image. It is sent as the first turn, which holds its last question."""
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None
    """For the chat template."""

    @property
    def estimated_tokens(self) -> int:
        return _estimated_tokens(" ".join(map(text_of, self.messages)) or self.turns[0])


def load_conversations(
    paths: Sequence[Path], limit: int | None, max_input_len: int | None, questions: Path | None = None
) -> list[Conversation]:
    """`limit` takes rows evenly from each path, since data sets tend to be sorted by kind. `questions` are for the
    folders of images."""
    if questions and not any(map(_is_image_folder, paths)):
        raise SetupError("--questions are asked about a folder of images, but no data set is one")
    conversations, asked = [], _read_questions(questions) if questions else _QUESTIONS
    for path in paths:
        stored = list(_rows(path, asked))
        rows = [(origin, row) for origin, row in stored if not is_chat_row(row) or chat_request(row, origin)]
        if not rows:
            raise SetupError(f"{path} has no rows{' in which a user speaks' if stored else ''}")
        if skipped := len(stored) - len(rows):
            logging.getLogger(__name__).warning("%s: skipped %d rows in which no user speaks", path, skipped)
        conversations += [_conversation(row, origin, path.parent) for origin, row in spread(rows, limit or len(rows))]
    if max_input_len:
        conversations = [item for item in conversations if item.estimated_tokens <= max_input_len]
        if not conversations:
            raise SetupError(f"every prompt is longer than --max-input-len ({max_input_len})")
    return conversations


def spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _read_questions(path: Path) -> list[str]:
    return [conversation.turns[0] for conversation in load_conversations([path], None, None)]


def _is_image_folder(path: Path) -> bool:
    return path.is_dir() and not record_files(path)


def _rows(path: Path, questions: Sequence[str]) -> Iterator[tuple[str, Any]]:
    if _is_image_folder(path):
        return _image_rows(path, questions)
    return record_rows(path) if path.is_dir() else prompt_rows(path)


def _image_rows(folder: Path, questions: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for index, image in enumerate(find_images([folder])):
        yield image.name, {"prompt": questions[index % len(questions)], "image": str(image)}


def _conversation(row: Any, origin: str, folder: Path) -> Conversation:
    match row:
        case str(text):
            return Conversation(origin, (text,))
        case {"turns": [_, *_] as turns} if all(isinstance(turn, str) for turn in turns):
            return Conversation(origin, tuple(turns), _images(row, origin, folder))
        case {"prompt": str(text)} | {"question": str(text)}:
            return Conversation(origin, (text,), _images(row, origin, folder))
        case {"input": str(text), "instruction": str(instruction), "output": str(output)}:
            prompt, images = f"{text} {instruction}", _images(row, origin, folder)
            return Conversation(origin, (prompt,), images, is_raw=True, max_tokens=_estimated_tokens(output))
    if is_chat_row(row):
        return _recorded_chat(read_chat(row, origin, folder), origin)
    raise SetupError(
        f'{origin}: expected an object with "turns" (a list of texts), "prompt", "question", "messages", '
        f'"conversations", or "input", "instruction" and "output"; got {json.dumps(row):.80}'
    )


def _recorded_chat(chat: Chat, origin: str) -> Conversation:
    images = tuple(image if isinstance(image, str) else image.read_bytes() for image in chat.images)
    turns, messages = (chat.question,), tuple(chat.messages)
    return Conversation(origin, turns, images, chat.is_raw, chat.max_tokens, messages, chat.tools, chat.variables)


def _images(row: dict[str, Any], origin: str, folder: Path) -> tuple[bytes, ...]:
    return tuple(path.read_bytes() for path in image_paths(row, origin, folder))


def _estimated_tokens(text: str) -> int:
    return int(_TOKENS_PER_WORD * len(text.split(" ")))
