"""LLaVA as its authors' code saves it: `mm_` settings in the config, `mm_projector` in the weights."""

import ast
import math
import re
from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image

from draftline.config import Settings
from draftline.config.vision import VisionSettings
from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.families.composed import Composed
from draftline.models.vision.families.llava_next import TileGrid, load_newline
from draftline.models.vision.family import ImageLayout
from draftline.models.vision.towers import is_transformers_tower, tower_folder


class OriginalLlava(Composed):
    """A composed model whose config supplies what `[vision]` leaves unset."""

    adds_special_tokens = True

    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings.model_copy(update={"vision": _completed(settings.vision, checkpoint)}), checkpoint)
        self._fit = checkpoint.config.get("image_aspect_ratio") or "square"
        merge = checkpoint.config.get("mm_patch_merge_type", "flat")
        is_tiled = (self._fit, merge) == ("anyres", "spatial_unpad") and is_transformers_tower(self.vision)
        if self._fit not in ("square", "pad") and not is_tiled:
            raise SetupError(
                f"image_aspect_ratio in {checkpoint.name} must be square, pad, or anyres with spatial_unpad and "
                f"a transformers tower; got {self._fit} with {merge}"
            )

    def marker(self, placeholder: str) -> str:
        has_edges = self.checkpoint.config.get("mm_use_im_start_end")
        return f"<im_start>{placeholder}<im_end>" if has_edges else placeholder

    def layout(self, height: int, width: int) -> ImageLayout:
        return self._grid.layout(height, width) if self._fit == "anyres" else super().layout(height, width)

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        if self._fit != "anyres":
            return super().slice_image(self._padded(image) if self._fit == "pad" else image)
        image = self.shrink(image)
        return self._tiler(image, return_tensors="pt").pixel_values[0], self.layout(image.height, image.width)

    def arrange(self, projected: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
        if self._fit == "anyres":
            return self._grid.arrange(projected, layout, self._newline)
        return super().arrange(projected, layout)

    def _padded(self, image: Image.Image) -> Image.Image:
        image = self.shrink(image, math.isqrt(self.settings.limits.max_image_pixels))
        edge = max(image.size)
        square = Image.new("RGB", (edge, edge), tuple(int(255 * mean) for mean in self.image_processor.image_mean))
        square.paste(image, ((edge - image.width) // 2, (edge - image.height) // 2))
        return square

    @cached_property
    def _grid(self) -> TileGrid:
        given = self.checkpoint.config["image_grid_pinpoints"]
        sizes = ast.literal_eval(given) if isinstance(given, str) else given
        resolutions = [[height, width] for width, height in sizes]
        return TileGrid(resolutions, self.slice_shape[1], math.isqrt(self.rows_per_tile))

    @cached_property
    def _tiler(self) -> Any:
        return transformers.LlavaNextImageProcessorPil.from_pretrained(
            tower_folder(self.vision), image_grid_pinpoints=self._grid.resolutions
        )

    @cached_property
    def _newline(self) -> torch.Tensor:
        return load_newline(self)


def _completed(vision: VisionSettings, checkpoint: Checkpoint) -> VisionSettings:
    config = checkpoint.config
    found: dict[str, Any] = {"feature_layer": config.get("mm_vision_select_layer", -2)}
    if config.get("mm_vision_select_feature") == "cls_patch":
        found["drop_tokens"] = 0
    if vision.tower is None:
        if config.get("s2"):
            raise SetupError(
                f"{checkpoint.name} runs its tower at several scales (s2); set vision.tower to file.py:factory"
            )
        # The name comes from a downloaded file, so it must never be taken for a plug-in.
        name = config["mm_vision_tower"]
        found["tower"] = str(checkpoint.folder / name) if (checkpoint.folder / name).is_dir() else name
        if not is_transformers_tower(VisionSettings(tower=found["tower"])):
            raise SetupError(f"mm_vision_tower must be a folder or a hub id, got {name!r}; set vision.tower")
    if vision.projector is None and vision.projector_model is None:
        kind = config.get("mm_projector_type", "linear")
        if not re.fullmatch(r"linear|mlp\d+x_gelu", kind):
            raise SetupError(
                f"{checkpoint.name} has a projector of type {kind!r}; set vision.projector to file.py:factory"
            )
        found["projector"] = "linear" if kind == "linear" else "mlp"
    return vision.model_copy(update={key: value for key, value in found.items() if getattr(vision, key) is None})
