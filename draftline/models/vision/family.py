"""What the stages need to know about a family of vision-language models."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import nn

from draftline.config import Settings
from draftline.devices import dtype_on, target_device
from draftline.errors import InvalidRequest, SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.unread import require_all_read
from draftline.models.vision.weights import Weights, load_module, names_with, stored_names


class ImageLayout(NamedTuple):
    """One image's entry in the `image_layout` tensor."""

    slices: int
    """Its tiles or patches: how many entries of `pixel_values` and of `vision_features` it has."""
    rows: int
    """How many prompt positions it fills."""
    height: int
    """With `width`, the grid or size from which the family works out the other two."""
    width: int


Tower = Callable[[torch.Tensor, ImageLayout], torch.Tensor]
"""One image's [slices, 3, h, w] to [slices, tokens, width]."""
Projection = Callable[[torch.Tensor], torch.Tensor]
"""One image's [slices, tokens, width] to what `Family.arrange` takes; for tiles, [slices, embeddings, H]."""


class Family(ABC):
    """Constructing one reads only the config. Each stage then loads the part that it runs."""

    adds_special_tokens = True
    """Whether a rendered chat gets the tokenizer's special tokens, as from transformers' processors."""
    is_tiled = True
    """Whether the tower needs nothing but the slices, so that any other tower can take its place."""
    template_marker: str | None = None
    """What its chat template writes for an image, if that is not the placeholder."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self.settings = settings
        self.vision = settings.vision
        self.checkpoint = checkpoint
        self.device = target_device(settings)
        self.dtype = dtype_on(self.device, settings)

    @cached_property
    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    @cached_property
    def image_processor(self) -> Any:
        return load_image_processor(self.checkpoint.folder)

    @cached_property
    def placeholder_id(self) -> int:
        """The id at the positions that image embeddings fill."""
        return self.config.image_token_id

    @property
    @abstractmethod
    def slice_shape(self) -> tuple[int, int, int]: ...

    @abstractmethod
    def layout(self, height: int, width: int) -> ImageLayout:
        """For tiled families, (0, 0) is an image of a single tile."""

    @abstractmethod
    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        """Resizes, cuts and normalises an RGB image into float32 [slices, *slice_shape]."""

    @abstractmethod
    def load_tower(self) -> Tower: ...

    @abstractmethod
    def load_projection(self) -> Projection: ...

    def slice_normalised(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ImageLayout]:
        """Takes [3, h, w] that the caller has prepared."""
        if pixels.shape != self.slice_shape:
            raise InvalidRequest(
                f"each image in pixel_values must have shape {list(self.slice_shape)}, got {list(pixels.shape)}"
            )
        return pixels[None], self.layout(0, 0)

    def arrange(self, projected: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
        """[1 + layers, embeddings, H]: the image's embeddings in prompt order, then those for each early layer."""
        return projected.reshape(1, -1, projected.shape[-1])

    def marker(self, placeholder: str) -> str:
        """What `<image>` stands for in this family's prompts."""
        return placeholder

    def image_text(self, layout: ImageLayout, placeholder: str) -> str:
        """What one placeholder expands to."""
        return placeholder * layout.rows

    def positions(self, ids: torch.Tensor, layouts: Sequence[ImageLayout]) -> torch.Tensor | None:
        return None

    def load(self, build: Callable[[], nn.Module], part: str, weights: Weights | None = None, spare: str = "") -> Any:
        """Builds a module and fills it from the checkpoint's tensors that have `part` in their names.

        It must read them all, but for those that the pattern `spare` matches.
        """
        weights = self.checkpoint if weights is None else weights
        module = load_module(build, (weights, part), self.device, self.dtype)
        unread = set(names_with(weights, part)) - set(stored_names(module, weights, part).values())
        require_all_read(
            (name for name in unread if not (spare and re.search(spare, name))), self.checkpoint.name, f"its {part}"
        )
        return module

    def shrink(self, image: Image.Image, longest_edge: int | None = None) -> Image.Image:
        """By default, applies `image_size` for families whose processor has no such setting."""
        scale = (longest_edge or self.settings.image_size or max(image.size)) / max(image.size)
        if scale >= 1:
            return image
        width, height = (math.ceil(edge * scale - 1e-6) for edge in image.size)
        return image.resize((width, height), Image.Resampling.BICUBIC)

    def read_layouts(self, image_layout: torch.Tensor, slices: int, name: str) -> list[ImageLayout]:
        """Checks an `image_layout` tensor against the `slices` entries of the tensor called `name`."""
        if image_layout.ndim != 2 or image_layout.shape[1] != 4 or image_layout.is_floating_point():
            raise InvalidRequest(f"image_layout must be integers of shape [images, 4], got {list(image_layout.shape)}")
        layouts = [ImageLayout(*row) for row in image_layout.tolist()]
        for layout in layouts:
            if min(layout) < 0 or not layout.rows or layout != self.layout(layout.height, layout.width):
                raise InvalidRequest(f"image_layout must be as preprocessing gives it, got the row {list(layout)}")
        if (total := sum(layout.slices for layout in layouts)) != slices or not layouts:
            raise InvalidRequest(f"{name} must have the {total} entries that image_layout describes, got {slices}")
        return layouts


def load_image_processor(folder: Path, processor_class: Any = None) -> Any:
    """Always the PIL class, so that the pixels do not depend on whether torchvision is installed."""
    try:
        saved, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    except OSError as error:
        raise SetupError(f"{folder} has no readable preprocessor_config.json") from error
    if processor_class:
        return processor_class.from_pretrained(folder)
    name = saved.get("image_processor_type") or saved.get("feature_extractor_type", "")
    stem = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", name).replace("Qwen2_5_VL", "Qwen2VL")
    if not hasattr(transformers, f"{stem}ImageProcessorPil"):
        raise SetupError(f"transformers has no image processor {name!r}, which {folder} asks for")
    return getattr(transformers, f"{stem}ImageProcessorPil").from_pretrained(folder)


def with_sdpa(config: Any) -> Any:
    config._attn_implementation = "sdpa"
    return config
