"""The second stage: pixels through the vision tower."""

import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.vision.families import find_family, require_family
from draftline.models.vision.family import Tower
from draftline.models.vision.towers import load_custom_tower


class VisionEncoder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._family = find_family(settings)
        self._tower: Tower | None = None
        if self._family and not settings.vision.encoder_model:
            self._tower = load_custom_tower(self._family) if settings.vision.tower else self._family.load_tower()

    @torch.no_grad()
    def __call__(self, pixel_values: torch.Tensor, image_layout: torch.Tensor) -> torch.Tensor:
        """[slices, 3, h, w] to [slices, tokens, width]."""
        family = require_family(self._family, self._settings)
        if self._tower is None:
            raise SetupError(f"the tower is the Triton model {self._settings.vision.encoder_model}; call that")
        if pixel_values.shape[1:] != family.slice_shape:
            shape = ", ".join(map(str, family.slice_shape))
            raise InvalidRequest(f"pixel_values must have shape [slices, {shape}], got {list(pixel_values.shape)}")
        layouts = family.read_layouts(image_layout, len(pixel_values), "pixel_values")
        images = pixel_values.split([layout.slices for layout in layouts])
        # One image at a time: kernels are chosen by batch size, so a neighbour would change the last bits.
        features = [
            self._tower(pixels.to(family.device, family.dtype).contiguous(), layout)
            for pixels, layout in zip(images, layouts, strict=True)
        ]
        return features[0].contiguous() if len(features) == 1 else torch.cat(features)
