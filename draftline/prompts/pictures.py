"""A picture's way to its rows: decoding, tiling, the tower and the projector."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import NamedTuple, TypeVar

import torch
from PIL import Image

from draftline.config import Settings
from draftline.devices import target_device
from draftline.errors import InvalidRequest, SetupError
from draftline.models.vision.families import find_family, require_family
from draftline.models.vision.family import ImageLayout
from draftline.models.vision.projector import Projected, Projector
from draftline.prompts.checks import InputChecks
from draftline.prompts.images import read_image, readable_formats, squeeze_strip

Picture = bytes | torch.Tensor
"""A file, uint8 [h, w, 3], or normalised floats [3, h, w]."""
EncodeImages = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Project = Callable[[torch.Tensor, torch.Tensor], Projected]
Result = TypeVar("Result")

_CALLS_TO_A_REPLACEMENT = 4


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
        self._checks = InputChecks(settings)
        # One thread, since torch keeps cuBLAS's handles and cuDNN's plans by thread, and a plug-in need not be safe.
        self._turns = ThreadPoolExecutor(_CALLS_TO_A_REPLACEMENT if settings.vision.encoder_model else 1, "tower")
        # On the default stream, sending one picture's features on would wait for the next one's tower.
        # torch reuses its streams in turn; one of this priority is never that on which an engine captures graphs.
        device = target_device(settings)
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def __call__(self, picture: Picture, number: int) -> EncodedPicture:
        with self._on_stream():
            pixels, layout = self._slice(picture, number)
        if layout.rows > (context := self._checks.context):
            raise InvalidRequest(f"image {number} takes {layout.rows} tokens, but the context holds {context}")
        projected = self._projected(pixels, torch.tensor([layout], dtype=torch.int32))
        rows, layers = projected.image_features, projected.layer_features
        if list(rows.shape) != (expected := [layout.rows, self._checks.hidden_size]):
            raise SetupError(
                f"the projector must give image_features of shape {expected} for this image, got {list(rows.shape)}"
            )
        features = rows[None] if layers is None else torch.cat([rows[None], layers])
        return EncodedPicture(layout, features.to("cpu", self._checks.dtype))

    def encode_images(self, pixel_values: torch.Tensor, image_layout: torch.Tensor) -> torch.Tensor:
        features = self._in_turn(lambda: self._encode_images(pixel_values, image_layout))
        if features.is_cuda:  # Its caller may go on with it on another stream.
            features.record_stream(torch.cuda.current_stream(features.device))
        return features

    def _projected(self, pixels: torch.Tensor, layout: torch.Tensor) -> Projected:
        if isinstance(self._project, Projector):
            return self._in_turn(lambda: self._project(self._encode_images(pixels, layout), layout))
        return self._project(self.encode_images(pixels, layout), layout)  # A call, which the next tower overlaps.

    def _in_turn(self, work: Callable[[], Result]) -> Result:
        """Runs on the tower's thread, and returns when the device has finished."""

        def launch() -> tuple[Result, torch.cuda.Event | None]:
            with self._on_stream():
                return work(), self._stream.record_event(torch.cuda.Event(blocking=True)) if self._stream else None

        result, finished = self._turns.submit(copy_context().run, launch).result()
        if finished:
            finished.synchronize()
        return result

    def _on_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
