"""A picture's way to its rows, in one process: its pixels and the tower's features never leave the device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import NamedTuple, TypeVar

import torch
from PIL import Image

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.families import find_family, require_family
from draftline.models.vision.family import ImageLayout
from draftline.models.vision.projector import Projected
from draftline.prompts.checks import InputChecks
from draftline.prompts.images import read_image, readable_formats, squeeze_strip

Picture = bytes | torch.Tensor
"""A file, uint8 [h, w, 3], or normalised floats [3, h, w]."""
EncodeImages = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Project = Callable[[torch.Tensor, torch.Tensor], Projected]
Result = TypeVar("Result")

_CALLS_TO_A_REPLACEMENT = 4
_USUAL_SIZES = (640, 640), (640, 480), (640, 320), (640, 160)


class EncodedPicture(NamedTuple):
    layout: ImageLayout
    features: torch.Tensor
    """[1 + layers, rows, H] on the CPU, in the model's dtype: its rows, then those for each early layer."""

    @property
    def nbytes(self) -> int:
        return self.features.nbytes


class PictureSlicer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._family = settings, find_family(settings)
        if self._family:
            self._family.slice_image(Image.new("RGB", (64, 48)))  # A bad processor config fails at start.
            readable_formats()  # Loads the codecs.

    def __call__(self, picture: Picture, number: int) -> tuple[torch.Tensor, ImageLayout]:
        """`number` counts from 1, and names the picture in errors."""
        family = require_family(self._family, self._settings)
        if not isinstance(picture, torch.Tensor):
            image = read_image(bytes(picture), f"image {number}", self._settings.limits)
        elif picture.dtype == torch.uint8:
            image = Image.fromarray(picture.cpu().numpy())
        else:
            return family.slice_normalised(picture.detach().float())
        return family.slice_image(squeeze_strip(image))


class PictureEncoder:
    """Callers decode and wait on their own threads, so one picture's work on the host overlaps another's tower."""

    def __init__(self, settings: Settings, encode_images: EncodeImages, project: Project) -> None:
        self._slice, self._encode_images, self._project = PictureSlicer(settings), encode_images, project
        self._checks = InputChecks(settings, LanguageCheckpoint(settings.model))
        # One thread, since torch keeps cuBLAS's handles and cuDNN's plans by thread, and a plug-in need not be safe.
        self._turns = ThreadPoolExecutor(_CALLS_TO_A_REPLACEMENT if settings.vision.encoder_model else 1, "tower")

    def __call__(self, picture: Picture, number: int) -> EncodedPicture:
        pixels, layout = self._slice(picture, number)
        if layout.rows > (context := self._checks.context):
            raise InvalidRequest(f"image {number} takes {layout.rows} tokens, but the context holds {context}")
        features, arrival = self.in_turn(lambda: self._launch(pixels, layout))
        if arrival:
            arrival.synchronize()
        return EncodedPicture(layout, features)

    def in_turn(self, work: Callable[[], Result]) -> Result:
        """For anything that runs the tower."""
        return self._turns.submit(copy_context().run, work).result()

    def warm_up(self) -> None:
        """A GPU's libraries choose and load their kernels when they first see a number of tiles."""
        for width, height in _USUAL_SIZES:
            with suppress(InvalidRequest):  # Too short a context.
                self(torch.zeros(height, width, 3, dtype=torch.uint8), 1)

    def _launch(self, pixels: torch.Tensor, layout: ImageLayout) -> tuple[torch.Tensor, torch.cuda.Event | None]:
        layout_row = torch.tensor([layout], dtype=torch.int32)
        projected = self._project(self._encode_images(pixels, layout_row), layout_row)
        rows, expected = projected.image_features, [layout.rows, self._checks.hidden_size]
        if list(rows.shape) != expected:
            raise SetupError(
                f"the projector must give image_features of shape {expected} for this image, got {list(rows.shape)}"
            )
        layers = [] if projected.layer_features is None else list(projected.layer_features)
        features = torch.stack([part.to(rows.device, self._checks.dtype) for part in (rows, *layers)])
        if not features.is_cuda:
            return features, None
        on_host, arrival = features.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
        arrival.record(torch.cuda.current_stream(features.device))
        return on_host, arrival
