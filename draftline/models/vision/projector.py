"""The third stage: the tower's features become embeddings of the language model's width."""

from dataclasses import dataclass

import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.vision.families import find_family, require_family
from draftline.models.vision.family import Projection
from draftline.models.vision.projections import load_custom_projection


@dataclass(frozen=True, eq=False)
class Projected:
    image_features: torch.Tensor
    """[embeddings, H]: those of all images, in prompt order."""
    layer_features: torch.Tensor | None = None
    """[n, embeddings, H]: added to the outputs of the first n layers."""


class Projector:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._family = find_family(settings)
        self._projection: Projection | None = None
        if self._family and not settings.vision.projector_model:
            is_custom = settings.vision.projector is not None
            self._projection = load_custom_projection(self._family) if is_custom else self._family.load_projection()

    @torch.no_grad()
    def __call__(self, vision_features: torch.Tensor, image_layout: torch.Tensor) -> Projected:
        family = require_family(self._family, self._settings)
        if self._projection is None:
            raise SetupError(f"the projector is the Triton model {self._settings.vision.projector_model}; call that")
        if vision_features.ndim != 3:
            raise InvalidRequest(
                f"vision_features must have shape [slices, tokens, width], got {list(vision_features.shape)}"
            )
        layouts = family.read_layouts(image_layout, len(vision_features), "vision_features")
        images = vision_features.split([layout.slices for layout in layouts])
        arranged = [
            family.arrange(self._projection(features.to(family.device, family.dtype).contiguous()), layout)
            for features, layout in zip(images, layouts, strict=True)
        ]
        for image, layout in zip(arranged, layouts, strict=True):
            if image.shape[1] != layout.rows:
                raise SetupError(
                    f"the projector gave {image.shape[1]} rows for an image that has {layout.rows} placeholders; "
                    "for a composed model, set vision.image_rows"
                )
        rows = torch.cat(arranged, dim=1)
        return Projected(rows[0], rows[1:] if len(rows) > 1 else None)
