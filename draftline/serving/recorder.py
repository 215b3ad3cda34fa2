"""Keeps served prompts and answers for `train-head` and `bench`. A request never waits for the disk, or fails of it."""

import base64
import logging
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from draftline.chat.messages import parse_messages, user_turn
from draftline.chat.template import IMAGE_MARKER
from draftline.config import Settings
from draftline.errors import SetupError
from draftline.prompts.images import file_bytes
from draftline.prompts.inputs import PromptInput
from draftline.record_files import RecordWriter
from draftline.serving.output.answers import Part, SequenceAnswer

log = logging.getLogger(__name__)

_MOST_WAITING_BYTES = 256 * 2**20
_BYTES_OF_A_REQUEST = 4096
"""Besides its prompt, so that short ones cannot pile up without end either."""
_SECONDS_BETWEEN_WARNINGS = 60


class Recorder:
    def __init__(self, settings: Settings) -> None:
        folder = Path(settings.speculation.record_dir or "")
        self._limits, gib = settings.limits, settings.speculation.record_gib
        try:
            self._writer = RecordWriter(folder, int(gib * 2**30), writers=2 if settings.server.openai_port else 1)
        except OSError as error:
            raise SetupError(f"speculation.record_dir: cannot use {error.filename}: {error.strerror}") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise SetupError(f"speculation.record_dir: cannot write to {folder}")
        self._thread, self._lock = ThreadPoolExecutor(1, "recorder"), threading.Lock()
        self._waiting_bytes = self._lost = 0
        self._next_warning = 0.0
        log.warning("recording users' prompts, images and answers in %s, up to %g GiB", folder, gib)

    def follow(self, given: PromptInput, answer: SequenceAnswer) -> None:
        """Records the request once its answer is whole, if text and image files are all that its prompt is made of."""
        if not _can_be_asked_again(given):
            return
        # A copy without the tensors, which hold the request's shared memory.
        prompt = PromptInput(given.text, given.messages, given.images, chat_options=given.chat_options)
        max_tokens, parts = answer.request.max_tokens, list[Part]()

        def keep(part: Part, is_last: bool) -> None:
            parts.append(Part(part.text, part.reasoning, part.calls))
            if is_last:
                self._submit(prompt, max_tokens, parts)

        answer.on_part = keep

    def close(self) -> None:
        """Writes what is waiting."""
        self._thread.shutdown()

    def _submit(self, prompt: PromptInput, max_tokens: int | None, parts: list[Part]) -> None:
        size = _BYTES_OF_A_REQUEST + len(prompt.messages or prompt.text or "") + sum(map(len, prompt.images or ()))
        with self._lock:
            fits = self._waiting_bytes + size <= _MOST_WAITING_BYTES
            self._waiting_bytes += size * fits
        if fits:
            self._thread.submit(self._write, prompt, max_tokens, parts, size)
        else:
            self._lose("the disk is too slow")

    def _write(self, prompt: PromptInput, max_tokens: int | None, parts: list[Part], size: int) -> None:
        try:
            row = {"time": int(time.time()), **self._request(prompt), "max_tokens": max_tokens, "answer": _whole(parts)}
            self._writer.append({name: value for name, value in row.items() if value})
        except Exception as error:
            self._lose(str(error))
        with self._lock:
            self._waiting_bytes -= size

    def _request(self, prompt: PromptInput) -> dict[str, Any]:
        files, options = (
            [file_bytes(image, "image", self._limits) for image in prompt.images or ()],
            prompt.chat_options,
        )
        if prompt.messages is not None:
            messages = parse_messages(prompt.messages, len(files), self._limits)
        elif files:
            messages = user_turn(prompt.text or "", len(files))
        else:
            return {"raw_prompt": prompt.text}
        urls = (f"data:image/*;base64,{base64.b64encode(file).decode()}" for file in files)
        links = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
        for message in messages:
            if isinstance(parts := message["content"], list):
                message["content"] = [next(links) if part["type"] == "image" else part for part in parts]
        tools = [tool.definition for tool in options.tools]
        return {"messages": messages, "tools": tools, "chat_template_kwargs": dict(options.variables)}

    def _lose(self, cause: str) -> None:
        with self._lock:
            self._lost += 1
            if (now := time.monotonic()) >= self._next_warning:
                self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
                log.warning("%d requests so far are missing from the record; the last: %s", self._lost, cause)


def _can_be_asked_again(given: PromptInput) -> bool:
    pixels = given.image_pixels, given.pixel_values
    rows = given.image_features, given.prompt_embedding_table, given.text_weights, given.feature_weights, given.edits
    if any(tensor is not None for tensor in (*pixels, *rows, given.position_ids)):
        return False
    if given.messages is not None:
        return given.chat_options.add_generation_prompt
    return bool(given.text) and not (given.images and IMAGE_MARKER in (given.text or ""))


def _whole(parts: Sequence[Part]) -> dict[str, Any]:
    answer: dict[str, Any] = {"text": "".join(part.text for part in parts)}
    if reasoning := "".join(part.reasoning for part in parts):
        answer["reasoning"] = reasoning
    if calls := [{"name": name, "arguments": arguments} for part in parts for _, name, arguments in part.calls]:
        answer["tool_calls"] = calls
    return answer
