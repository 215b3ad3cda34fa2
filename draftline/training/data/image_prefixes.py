"""An image prefix is the start of a prompt up to its last image's end. It is encoded once and asked about many times.

Flags and stored files call one a scene.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from draftline.chat.template import Message
from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.vision.encoder import VisionEncoder
from draftline.models.vision.projector import Projector
from draftline.prompts.encoder import PromptEncoder, Stages
from draftline.prompts.images import read_image
from draftline.prompts.inputs import PromptInput
from draftline.prompts.prompt import Prompt
from draftline.training.data.pictures import altered, drawn_chart, drawn_page, is_graphic
from draftline.training.data.sources import HELD_OUT_ONE_IN, PromptFile, split_images
from draftline.training.files import make_folder, replacing
from draftline.training.options import GenerationOptions

_DRAWN_SHARE = 0.1
_SEVERAL_SHARE = 0.04
_LARGEST_EDGE = 2048
FIRST_CHAT_PREFIX = 2**30
"""The prefix of a chat in the prompt file is numbered by its row, from here."""


class ImagePrefix(NamedTuple):
    number: int
    start: Prompt
    images: int
    is_graphic: bool
    is_held_out: bool


def question_about(images: int, text: str) -> Message:
    return {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def after_images(ids: np.ndarray, placeholder_id: int) -> int:
    return int(np.flatnonzero(ids == placeholder_id)[-1]) + 1


class ImagePrefixStore:
    def __init__(self, data_folder: Path) -> None:
        self._folder = make_folder(data_folder / "scenes")

    def __contains__(self, number: int) -> bool:
        return self._path(number).exists()

    def read(self, number: int) -> ImagePrefix:
        stored = load_file(self._path(number))
        positions = stored["positions"].numpy() if "positions" in stored else None
        start = Prompt(stored["ids"].numpy(), stored["rows"], positions, stored.get("layer_rows"))
        images, graphic, held_out = stored["facts"].tolist()
        return ImagePrefix(number, start, images, bool(graphic), bool(held_out))

    def write(self, prefix: ImagePrefix) -> None:
        start = prefix.start
        parts = {"ids": start.ids, "rows": start.rows, "positions": start.position_ids, "layer_rows": start.layer_rows}
        tensors = {name: torch.as_tensor(part).contiguous() for name, part in parts.items() if part is not None}
        with replacing(self._path(prefix.number)) as path:
            save_file(tensors | {"facts": torch.tensor(prefix[2:])}, path)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"


class ImagePrefixMaker:
    """A prefix follows from the seed and its number alone."""

    def __init__(
        self, settings: Settings, options: GenerationOptions, prompts: PromptFile, placeholder_id: int
    ) -> None:
        self._limits, self._options, self._placeholder_id = settings.limits, options, placeholder_id
        settings = settings.model_copy(update={"vision": settings.vision.model_copy(update={"feature_cache_mib": 0})})
        parts = VisionEncoder(settings), Projector(settings)
        self._full_size = self._usual = PromptEncoder(settings, Stages.local(settings, *parts))
        if options.image_size:
            reduced = settings.model_copy(update={"image_size": options.image_size})
            self._usual = PromptEncoder(reduced, Stages.local(reduced, *parts))
        self._trainable, self._held_out = split_images(options.images)
        Random(options.seed).shuffle(self._trainable)
        texts = (prompt for prompt in prompts if isinstance(prompt, str))
        long_prompts = (prompt for prompt in texts if len(prompt) > 500 and not prompts.is_held_out(prompt))
        self._page_texts = list(islice(long_prompts, 1000))

    def make(self, number: int) -> ImagePrefix:
        random = Random(f"{self._options.seed} scene {number}")
        # Not a multiple of any likely worker count, so that each worker gets some.
        turn, place = divmod(number, HELD_OUT_ONE_IN + 1)
        is_held_out = place == 1 and bool(self._held_out)
        pictures = (
            [self._read(self._held_out[turn % len(self._held_out)])] if is_held_out else self._draw(number, random)
        )
        is_full_size = len(pictures) == 1 and random.random() < self._options.full_size_share
        encoder = self._full_size if is_full_size else self._usual
        try:
            prompt = _encode(encoder, pictures)
        except InvalidRequest:  # A group may overfill a context that holds one image well.
            pictures = pictures[:1]
            prompt = _encode(encoder, pictures)
        return ImagePrefix(number, self._start(prompt), len(pictures), is_graphic(pictures[0]), is_held_out)

    def of_chat(self, number: int, given: PromptInput, images: Sequence[Path | str], is_held_out: bool) -> ImagePrefix:
        """Raises InvalidRequest where a server would."""
        if any(isinstance(image, str) and not image.startswith("data:") for image in images):
            raise InvalidRequest("train-head fetches no image from the web; give its path or a data URL")
        files = [image.encode(errors="replace") if isinstance(image, str) else image.read_bytes() for image in images]
        is_full_size = Random(f"{self._options.seed} scene {number}").random() < self._options.full_size_share
        prompt = (self._full_size if is_full_size else self._usual).encode(replace(given, images=files))
        return ImagePrefix(number, self._start(prompt), len(images), False, is_held_out)

    def _start(self, prompt: Prompt) -> Prompt:
        end = after_images(prompt.ids, self._placeholder_id)
        return Prompt(
            prompt.ids[:end],
            None if prompt.rows is None else prompt.rows[:end],
            None if prompt.position_ids is None else prompt.position_ids[:, :end],
            None if prompt.layer_rows is None else prompt.layer_rows[:, :end],
        )

    def _draw(self, number: int, random: Random) -> list[Image.Image]:
        if random.random() < _DRAWN_SHARE:
            is_page = self._page_texts and random.random() < 0.5
            return [drawn_page(random.choice(self._page_texts), random) if is_page else drawn_chart(random)]
        paths = [self._trainable[number % len(self._trainable)]]
        if random.random() < _SEVERAL_SHARE:
            paths += random.choices(self._trainable, k=random.randint(1, 2))
        pictures = [self._read(path) for path in paths]
        return pictures if number < len(self._trainable) else [altered(picture, random) for picture in pictures]

    def _read(self, path: Path) -> Image.Image:
        try:
            image = read_image(path.read_bytes(), str(path), self._limits)
        except (InvalidRequest, OSError) as error:
            raise SetupError(f"{error}; repair or remove it") from error
        image.thumbnail((_LARGEST_EDGE, _LARGEST_EDGE))
        return image


def _encode(encoder: PromptEncoder, pictures: list[Image.Image]) -> Prompt:
    pixels = torch.from_numpy(np.stack([np.asarray(each.resize(pictures[0].size)) for each in pictures]))
    return encoder.encode(PromptInput(messages=json.dumps([question_about(len(pictures), "?")]), image_pixels=pixels))
