"""The first stage: text and images in, ids and pixels out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.models.vision.families import find_family, require_family, warn_of_idle_settings
from draftline.models.vision.family import ImageLayout
from draftline.prompts.checks import InputChecks, check_shape
from draftline.prompts.inputs import PromptInput
from draftline.prompts.layout import PromptLayout
from draftline.prompts.pictures import PictureSlicer
from draftline.prompts.prompt import NO_ID

LayoutOf = Callable[[int], ImageLayout]
"""By a picture's index in the prompt."""


@dataclass(frozen=True, eq=False)
class Preprocessed:
    input_ids: torch.Tensor
    """int32 [L], with one placeholder for each image row."""
    pixel_values: torch.Tensor | None = None
    """float32 [slices, 3, h, w]: the tiles or patches of all images, in order."""
    image_layout: torch.Tensor | None = None
    """int32 [images, 4]: an `ImageLayout` for each image."""
    position_ids: torch.Tensor | None = None
    """int32 [3, L], for families with multimodal RoPE."""


class Preprocessor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._checks = InputChecks(settings)
        self._family = find_family(settings)
        warn_of_idle_settings(settings, self._family)
        self._layout = PromptLayout(settings, self._family)

    @cached_property
    def slicer(self) -> PictureSlicer:
        """Nothing else here touches a GPU."""
        return PictureSlicer(self._settings)

    def __call__(self, given: PromptInput, layout_of: LayoutOf | None = None) -> Preprocessed:
        """A caller that reads the pictures itself gives `layout_of`, and gets no pixels."""
        self._checks.sources(given)
        if len(given.pictures):
            require_family(self._family, self._settings)
        if given.input_ids is not None:
            check_shape(given.input_ids, "input_ids", "L")
            # The fuser, which has the prompt's table, checks the upper end.
            ids = self._checks.ids(given.input_ids, table_rows=2**31 - self._checks.vocab_size)
            pixels, layouts = self._slice_images(given, layout_of)
            expanded = self._layout.expand(ids, layouts)
        elif given.input_embeds is not None:
            return Preprocessed(torch.full((len(given.input_embeds),), NO_ID, dtype=torch.int32))
        else:
            texts, add_special_tokens = self._layout.render(given)
            if not given.may_exceed_context:
                self._layout.refuse_if_far_too_long(texts, self._checks.context)
            pixels, layouts = self._slice_images(given, layout_of)
            expanded = self._layout.encode(texts, add_special_tokens, layouts)
        if not given.may_exceed_context:
            self._checks.length(len(expanded))
        input_ids = torch.from_numpy(np.array(expanded, np.int32))
        if not (layouts and self._family):
            return Preprocessed(input_ids)
        return Preprocessed(
            input_ids,
            pixel_values=torch.cat(pixels) if len(pixels) > 1 else next(iter(pixels), None),
            image_layout=torch.tensor(layouts, dtype=torch.int32),
            position_ids=self._family.positions(input_ids, layouts),
        )

    def _slice_images(
        self, given: PromptInput, layout_of: LayoutOf | None
    ) -> tuple[list[torch.Tensor], list[ImageLayout]]:
        pixels, layouts = [], []
        for index, picture in enumerate(given.pictures):
            if layout_of:
                layout = layout_of(index)
            else:
                slices, layout = self.slicer(picture, index + 1)
                pixels.append(slices)
            layouts.append(layout)
            if (rows := sum(image.rows for image in layouts)) > self._checks.context:
                raise InvalidRequest(
                    f"the first {index + 1} images take {rows} tokens, but the context holds {self._checks.context}"
                )
        return pixels, layouts
