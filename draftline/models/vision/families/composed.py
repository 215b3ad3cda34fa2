"""Any tower and projector in front of any language model, as `[vision]` describes them."""

from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image

from draftline.errors import SetupError
from draftline.models.vision.family import Family, ImageLayout, Projection, Tower, load_image_processor
from draftline.models.vision.projections import BUILT_IN, load_custom_projection
from draftline.models.vision.towers import (
    is_transformers_tower,
    load_custom_tower,
    timm_image_processor,
    tower_config,
    tower_folder,
)
from draftline.prompts.prompt import NO_ID


class Composed(Family):
    adds_special_tokens = False

    @cached_property
    def placeholder_id(self) -> int:
        """No token stands for an image, so the vocabulary stays as it is."""
        return NO_ID

    @cached_property
    def slice_shape(self) -> tuple[int, int, int]:
        _, height, width = self._pixels(Image.new("RGB", (64, 48))).shape[1:]
        return 3, height, width

    def layout(self, height: int, width: int) -> ImageLayout:
        return ImageLayout(1, self.rows_per_tile, 0, 0)

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        return self._pixels(self.shrink(image)), self.layout(0, 0)

    def load_tower(self) -> Tower:
        return load_custom_tower(self)

    def load_projection(self) -> Projection:
        return load_custom_projection(self)

    @cached_property
    def rows_per_tile(self) -> int:
        vision = self.vision
        if vision.image_rows:
            return vision.image_rows
        if not is_transformers_tower(vision) or vision.projector not in BUILT_IN:
            raise SetupError("set vision.image_rows to the number of rows that the projector gives for one image")
        config = tower_config(vision)
        tokens = (self.slice_shape[1] // config.patch_size) * (self.slice_shape[2] // config.patch_size)
        if vision.drop_tokens is not None:
            class_tokens = 0 if "siglip" in config.model_type else 1
            tokens += class_tokens + getattr(config, "num_register_tokens", 0) - vision.drop_tokens
        return tokens // vision.shuffle_factor**2 if vision.projector == "pixel_shuffle" else tokens

    @cached_property
    def image_processor(self) -> Any:
        vision = self.vision
        if vision.input_size:
            return transformers.ViTImageProcessorPil(
                size={"height": vision.input_size, "width": vision.input_size},
                resample=Image.Resampling.BICUBIC,
                image_mean=vision.image_mean,
                image_std=vision.image_std,
            )
        if is_transformers_tower(vision):
            return load_image_processor(tower_folder(vision))
        if vision.tower and vision.tower.startswith("timm:"):
            return timm_image_processor(vision)
        raise SetupError("set vision.input_size to the edge, in pixels, of the square that the tower takes")

    def _pixels(self, image: Image.Image) -> torch.Tensor:
        return self.image_processor(image, return_tensors="pt").pixel_values
