"""LLaVA-NeXT: the whole image, then a grid of tiles read line by line."""

from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image

from draftline.errors import SetupError
from draftline.models.vision.families.llava import Llava
from draftline.models.vision.family import Family, ImageLayout
from draftline.models.vision.weights import names_with


@dataclass(frozen=True)
class TileGrid:
    """Here a layout's height and width are the image's own, in pixels."""

    resolutions: list[list[int]]
    """The (height, width) that an image may be fitted into."""
    tile_edge: int
    patches_per_edge: int

    def layout(self, height: int, width: int) -> ImageLayout:
        patches = self.patches_per_edge**2
        if not (height and width):
            return ImageLayout(1, patches + 1, 0, 0)
        tiles = torch.empty(self._shape(height, width).numel(), patches, 1, device="meta")
        lines, columns, _ = self._stitch(tiles, height, width).shape
        return ImageLayout(1 + len(tiles), patches + lines * (columns + 1), height, width)

    def arrange(self, projected: torch.Tensor, layout: ImageLayout, newline: torch.Tensor) -> torch.Tensor:
        if layout.slices == 1:
            return torch.cat([projected[0], newline[None]])[None]
        picture = self._stitch(projected[1:], layout.height, layout.width)
        lines = torch.cat([picture, newline.expand(len(picture), 1, -1)], dim=1)
        return torch.cat([projected[0], lines.flatten(0, 1)])[None]

    def _shape(self, height: int, width: int) -> torch.Size:
        from transformers.image_processing_utils import select_best_resolution

        fitted = select_best_resolution((height, width), self.resolutions)
        return torch.Size(edge // self.tile_edge for edge in fitted)

    def _stitch(self, tiles: torch.Tensor, height: int, width: int) -> torch.Tensor:
        """[lines, columns, H]: the tiles' patches side by side, less those that show only padding."""
        from transformers.models.llava_next.modeling_llava_next import unpad_image

        side = self.patches_per_edge
        grid = tiles.reshape(*self._shape(height, width), side, side, -1)
        picture = grid.permute(4, 0, 2, 1, 3).flatten(3, 4).flatten(1, 2)
        return unpad_image(picture, (height, width)).permute(1, 2, 0)


def load_newline(family: Family) -> torch.Tensor:
    """The learnt embedding that ends each line of patches."""
    names = names_with(family.checkpoint, "image_newline")
    if not names:
        raise SetupError(f"{family.checkpoint.name} has no tensor named image_newline")
    return family.checkpoint[names[0]].to(family.device, family.dtype)


class LlavaNext(Llava):
    def layout(self, height: int, width: int) -> ImageLayout:
        return self._grid.layout(height, width)

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        image = self.shrink(image)
        tiles = self.image_processor(image, return_tensors="pt").pixel_values[0]
        return tiles, self.layout(image.height, image.width)

    def arrange(self, projected: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
        return self._grid.arrange(projected, layout, self._newline)

    @cached_property
    def _grid(self) -> TileGrid:
        vision = self.config.vision_config
        return TileGrid(self.config.image_grid_pinpoints, vision.image_size, vision.image_size // vision.patch_size)

    @cached_property
    def _newline(self) -> torch.Tensor:
        return load_newline(self)
