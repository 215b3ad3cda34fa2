"""Makes the requests of one run, encoded and ready to send."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import torch
from PIL import Image

from draftline.bench.http_load import Request
from scripts.benchmarks.method import QUESTIONS, stamped_jpeg

Item = TypeVar("Item")

CHAT_TOKENS = 192
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_WARM_UP_TOKENS, _WARM_UP_PROMPT_TOKENS, _WARM_UP_PHOTOS = 16, 256, 4
_ORDINARY_IDS = 100, 40000


@dataclass(frozen=True)
class Material:
    vocab_size: int
    hidden_size: int
    questions: Sequence[str] = ()
    photos: Sequence[Path] = ()
    shrink: int = 1
    """Divides the numbers of clients, requests and tokens."""


class Workload:
    """The same seed gives the same requests. Another gives the same questions and photos, new to any cache."""

    def __init__(self, material: Material, seed: str, *, is_warm_up: bool = False) -> None:
        self._material, self._random, self._is_warm_up = material, Random(seed), is_warm_up

    def scaled(self, size: int) -> int:
        return max(size // self._material.shrink, min(size, 2))

    def count(self, requests: int, clients: int) -> int:
        return self.scaled(clients if self._is_warm_up else requests)

    def seconds(self, seconds: float) -> float:
        return 0 if self._is_warm_up else seconds / self._material.shrink

    def ids(self, length: int) -> list[int]:
        length = self.scaled(min(length, _WARM_UP_PROMPT_TOKENS) if self._is_warm_up else length)
        return self._random.choices(range(_ORDINARY_IDS[0], min(_ORDINARY_IDS[1], self._material.vocab_size)), k=length)

    def completion(self, ids: list[int], tokens: int, **options: Any) -> Request:
        return _request(_COMPLETIONS, prompt=ids, **options, max_tokens=self._tokens(tokens), ignore_eos=True)

    def random_ids(self, count: int, length: int, tokens: int, **options: Any) -> list[Request]:
        return [self.completion(self.ids(length), tokens, **options) for _ in range(count)]

    def over_models(self, models: Sequence[str], count: int, length: int, tokens: int) -> list[Request]:
        return [self.completion(self.ids(length), tokens, model=models[n % len(models)]) for n in range(count)]

    def chats(self, count: int, suffix: str = "", **options: Any) -> list[Request]:
        questions = _spread(self._material.questions, count)
        options["max_tokens"] = self._tokens(CHAT_TOKENS)
        return [_chat(self._numbered(question) + suffix, **options) for question in questions]

    def open_chats(self, count: int) -> list[Request]:
        limit = {"max_tokens": _WARM_UP_TOKENS} if self._is_warm_up else {}
        return [_chat(self._numbered("Tell me a long story."), ignore_eos=True, **limit) for _ in range(count)]

    def photos(self, count: int, tokens: int = CHAT_TOKENS, size: tuple[int, int] | None = None) -> list[Request]:
        requests = []
        count = min(count, _WARM_UP_PHOTOS) if self._is_warm_up else count
        for place, path in enumerate(_spread(self._material.photos, count)):
            photo = Image.open(path).resize(size) if size else Image.open(path)
            data = base64.b64encode(stamped_jpeg(photo, self._random)).decode()
            content = [
                {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}},
                {"type": "text", "text": QUESTIONS[place % len(QUESTIONS)]},
            ]
            requests.append(_chat(content, max_tokens=self._tokens(tokens)))
        return requests

    def embeddings(self, rows: int, tokens: int) -> Request:
        generator = torch.Generator().manual_seed(self._random.getrandbits(63))
        prompt = 0.02 * torch.randn(rows, self._material.hidden_size, generator=generator)
        torch.save(prompt.bfloat16(), file := io.BytesIO())
        data = base64.b64encode(file.getvalue()).decode()
        return _request(_COMPLETIONS, prompt_embeds=data, max_tokens=self._tokens(tokens), ignore_eos=True)

    def _tokens(self, tokens: int) -> int:
        return self.scaled(min(tokens, _WARM_UP_TOKENS) if self._is_warm_up else tokens)

    def _numbered(self, question: str) -> str:
        """The number lies in the prompt's first block, so no block of it is in a prefix cache."""
        return f"Question {self._random.randrange(10**6, 10**7)}: {question}"


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    """Evenly and in a fixed shuffle, since data sets tend to be sorted by kind."""
    chosen = [items[place * len(items) // count] for place in range(count)]
    Random(0).shuffle(chosen)
    return chosen


def _chat(content: object, **options: Any) -> Request:
    return _request(_CHAT, messages=[{"role": "user", "content": content}], **options)


def _request(path: str, **fields: Any) -> Request:
    """Most name no model, which both servers take to mean the one they have."""
    body = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | fields
    tokens = fields.get("max_tokens") if fields.get("ignore_eos") else None
    return Request(path, json.dumps(body, separators=(",", ":")).encode(), tokens)
