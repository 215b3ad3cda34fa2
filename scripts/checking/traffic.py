"""The requests of a soak run. Every run with the same seed sends the same ones."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageDraw

Options = dict[str, Any]

_TASKS = ("Explain", "Write a poem about", "List facts about", "Tell a story about", "Teach a child about")
_TOPICS = ("tides", "sourdough", "chess openings", "volcanoes", "café culture", "sorting", "bees", "Saturn's rings")
_DRAFT_LENGTHS = (None, None, 0, 2, 5)
_ONE_IN = 10
_LOW_ID, _HIGH_ID = 100, 200  # Ordinary tokens in any vocabulary.


@dataclass(frozen=True)
class Case:
    name: str
    options: Options


@dataclass(frozen=True)
class Call:
    fate: Literal["valid", "invalid", "cancelled"]
    case: Case
    num_draft_tokens: int | None
    chunks_before_cancel: int
    is_streamed: bool


class Traffic:
    def __init__(self, status: dict[str, Any], with_images: bool, seed: int) -> None:
        self._status = status
        self._with_images = with_images
        self._random = Random(seed)

    def valid_cases(self, count: int) -> list[Case]:
        kinds = list(self._valid_kinds().items())
        cases = []
        for number in range(count):
            name, make = kinds[number % len(kinds)]
            cases.append(Case(f"{name} {number}", {"max_tokens": self._random.randint(4, 40)} | make()))
        return cases

    def calls(self, valid: list[Case], count: int) -> list[Call]:
        invalid, random, calls = self._invalid_cases(), self._random, []
        for number in range(count):
            manner = (random.choice(_DRAFT_LENGTHS), random.randint(0, 2), random.random() < 0.5)
            case = random.choice(valid)
            if number % _ONE_IN == 0:
                calls.append(Call("invalid", invalid[number // _ONE_IN % len(invalid)], *manner))
            elif number % _ONE_IN == 1:
                calls.append(Call("cancelled", Case(case.name, case.options | {"max_tokens": 200}), *manner))
            else:
                calls.append(Call("valid", case, *manner))
        return calls

    def _valid_kinds(self) -> dict[str, Callable[[], Options]]:
        chat, random = self._chat, self._random
        kinds: dict[str, Callable[[], Options]] = {
            "chat": chat,
            "long text": lambda: {"prompt": " ".join(self._question() for _ in range(random.randint(3, 12)))},
            "ids": lambda: {"input_ids": [random.randrange(_LOW_ID, _HIGH_ID) for _ in range(random.randint(1, 90))]},
            "embeddings": lambda: {"input_embeds": self._rows(random.randint(1, 90))},
            "edited row": lambda: chat() | {"embedding_add_ids": [_LOW_ID], "embedding_add_rows": self._rows(1)},
            "sample": lambda: chat() | {"temperature": 0.9, "top_p": 0.9, "seed": random.randrange(1000)},
            "two samples": lambda: chat() | {"top_k": 20, "num_return_sequences": 2, "seed": random.randrange(1000)},
            "penalties": lambda: chat() | {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "min_tokens": 3},
            "words": lambda: chat() | {"stop_words": [".", " and"], "bad_words": ["the"], "return_log_probs": True},
            "guide": lambda: chat() | {"regex": r"[a-z]{3,9}( [a-z]{3,9}){2,6}\."},
        }
        if self._with_images:
            kinds["image"] = lambda: chat() | {"images": [self._picture("JPEG")]}
            kinds["two images"] = lambda: chat() | {"images": [self._picture("PNG"), self._picture("WEBP")]}
        # In a small pool these two cause preemptions: one by outgrowing it, the other by taking another's place.
        kinds["long answer"] = lambda: chat() | {"max_tokens": 160, "ignore_eos": True}
        kinds["urgent"] = lambda: chat() | {"priority": -1}
        return kinds

    def _invalid_cases(self) -> list[Case]:
        status, chat = self._status, self._chat()
        faults: dict[str, Options] = {
            "cut-off image": chat | {"images": [self._picture("PNG")[:60]]},
            "negative temperature": chat | {"temperature": -1.0},
            "id beyond the vocabulary": {"input_ids": [_LOW_ID, status["vocab_size"] + 5]},
            "rows of another width": {"input_embeds": np.zeros((3, status["hidden_size"] + 1), np.float32)},
            "rows that are not numbers": {"input_embeds": self._rows(3) * np.nan},
            "prompt beyond the context": {"input_ids": [_LOW_ID] * (status["max_context"] + 1)},
            "unknown role": {"messages": [{"role": "narrator", "content": "Hello"}]},
            "two prompts": chat | {"input_ids": [_LOW_ID]},
            "broken pattern": chat | {"regex": "(["},
        }
        return [Case(name, options | {"max_tokens": 4}) for name, options in faults.items()]

    def _question(self) -> str:
        return f"{self._random.choice(_TASKS)} {self._random.choice(_TOPICS)} in {self._random.randint(2, 99)} lines."

    def _chat(self) -> Options:
        return {"messages": [{"role": "user", "content": self._question()}]}

    def _rows(self, count: int) -> np.ndarray:
        generator = np.random.default_rng(self._random.getrandbits(32))
        return generator.normal(0, 0.1, (count, self._status["hidden_size"])).astype(np.float32)

    def _picture(self, file_format: str) -> bytes:
        random, file = self._random, io.BytesIO()
        image = Image.new("RGB", (random.randint(64, 480), random.randint(64, 480)), random.getrandbits(24))
        for _ in range(5):
            centre = (random.randrange(image.width), random.randrange(image.height))
            ImageDraw.Draw(image).circle(centre, random.randint(8, 80), random.getrandbits(24))
        image.save(file, file_format)
        return file.getvalue()
