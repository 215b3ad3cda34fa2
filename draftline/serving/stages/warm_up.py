"""Takes a prompt of each kind through the stages, so that no caller waits for what they build on first use, and a
stage that cannot work fails the start."""

import io
import json
import logging
from contextlib import suppress

import torch
from PIL import Image

from draftline.config import Settings
from draftline.errors import DraftlineError, InvalidRequest, SetupError
from draftline.models.vision.families import find_family
from draftline.models.vision.family import Family
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.inputs import PromptInput
from draftline.prompts.text.tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

_OTHER_SHAPES = (640, 640), (640, 320), (640, 160)
"""A GPU's libraries choose and load their kernels when they first see a number of tiles."""


def warm_up(encoder: PromptEncoder, settings: Settings, tokenizer: ChatTokenizer, hidden_size: int) -> None:
    # A control token that a user types needs a second tokenizer, whose making would stop the loop.
    text = "Hello " + "".join(tokenizer.backend.id_to_token(id_) or "" for id_ in tokenizer.end_ids)
    chat = json.dumps([{"role": "user", "content": text}])
    for prompt in (PromptInput(messages=chat), PromptInput(input_embeds=torch.zeros(2, hidden_size))):
        with suppress(InvalidRequest):  # No chat template.
            encoder.encode(prompt)
    if family := find_family(settings):
        try:
            encoder.encode(_picture_prompt(family, text))
        except InvalidRequest as error:  # Such as too short a context. Text and embeddings can still be served.
            log.warning("pictures are untested, since the dummy picture was refused: %s", error)
        except DraftlineError as error:
            raise SetupError(f"the dummy picture did not go through: {error}") from error


def warm_up_tower(encoder: PromptEncoder, settings: Settings) -> None:
    """After `warm_up`, and by only one of the models that share the tower."""
    family = find_family(settings)
    for size in _OTHER_SHAPES if family and family.device.type == "cuda" else ():
        with suppress(InvalidRequest):
            encoder.encode(PromptInput(text="Hello", images=[_photo(size)]))


def _picture_prompt(family: Family, text: str) -> PromptInput:
    """On a GPU, a photo's size loads the kernels that photos need. A CPU may take seconds over each tile."""
    is_on_cpu = family.device.type == "cpu"
    if is_on_cpu and family.is_tiled:
        return PromptInput(text=text, pixel_values=torch.zeros(1, *family.slice_shape))
    return PromptInput(text=text, images=[_photo((64, 48) if is_on_cpu else (640, 480))])


def _photo(size: tuple[int, int]) -> bytes:
    Image.new("RGB", size, "gray").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
