"""SmolVLM, SmolVLM2 and Idefics3: a grid of tiles, then the whole image as one more."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from draftline.errors import SetupError
from draftline.models.vision.family import Family, ImageLayout, Projection, Tower, load_image_processor, with_sdpa
from draftline.models.vision.resample import FILTERS, resize_where_it_is
from draftline.models.vision.siglip import SiglipLayers

_EDGE = "<fake_token_around_image>"


class Idefics3(Family):
    @property
    def slice_shape(self) -> tuple[int, int, int]:
        edge = self.config.vision_config.image_size
        return 3, edge, edge

    def layout(self, height: int, width: int) -> ImageLayout:
        tiles = height * width + 1
        return ImageLayout(tiles, tiles * self._rows_per_tile, height, width)

    def image_text(self, layout: ImageLayout, placeholder: str) -> str:
        tile = placeholder * (layout.rows // layout.slices)
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(layout.width)) + "\n"
            for row in range(layout.height)
        ]
        return "".join(lines) + ("\n" if lines else "") + f"{_EDGE}<global-img>{tile}{_EDGE}"

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        """The processor's steps and its very pixels, on the device: Pillow takes longer than a GPU's tower."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        processor, edge = self.image_processor, self.slice_shape[1]
        pixels = torch.from_numpy(np.array(image)).to(self.device, non_blocking=True).permute(2, 0, 1)
        if processor.do_resize:
            longest_edge = self.settings.image_size or processor.size["longest_edge"]
            size = get_resize_output_image_size(pixels, longest_edge)  # type: ignore[arg-type]
            pixels = resize_where_it_is(pixels, *size, processor.resample)
        rows, columns = _grid(pixels.shape[1], pixels.shape[2], edge) if processor.do_image_splitting else (1, 1)
        pixels = resize_where_it_is(pixels, rows * edge, columns * edge, processor.resample)
        if rows * columns == 1:
            return self._normalise(pixels[None]), self.layout(0, 0)
        tiles = pixels.reshape(3, rows, edge, columns, edge).permute(1, 3, 0, 2, 4).flatten(0, 1)
        whole = resize_where_it_is(pixels, edge, edge, processor.resample)
        return self._normalise(torch.cat([tiles, whole[None]])), self.layout(rows, columns)

    def load_tower(self) -> Tower:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

        config = with_sdpa(self.config.vision_config)
        tower = self.load(lambda: Idefics3VisionTransformer(config), "vision_model")
        positions = tower.embeddings.position_embedding(_whole_tile_positions(config).to(self.device))
        convolution, layers = tower.embeddings.patch_embedding, SiglipLayers(tower)
        size, side = config.patch_size, config.image_size // config.patch_size

        # Tiles are never padded, so this skips the tower's own forward, whose masks wait for the device.
        def encode(pixels: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
            # Patches do not overlap, so the convolution is one matrix product.
            patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
            patches = patches.reshape(len(pixels), side * side, -1)
            return layers(functional.linear(patches, convolution.weight.flatten(1), convolution.bias).add_(positions))

        return encode

    def load_projection(self) -> Projection:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        return self.load(lambda: Idefics3Connector(self.config), "connector")

    @property
    def _rows_per_tile(self) -> int:
        vision = self.config.vision_config
        return (vision.image_size // vision.patch_size) ** 2 // self.config.scale_factor**2

    @cached_property
    def image_processor(self) -> Any:
        # From its module, because transformers 5.17 does not export it unless torchvision is installed.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        processor = load_image_processor(self.checkpoint.folder, Idefics3ImageProcessorPil)
        if processor.resample not in FILTERS:
            raise SetupError(f"resample must be one of {sorted(map(int, FILTERS))}, got {processor.resample}")
        if (edge := processor.max_image_size["longest_edge"]) != self.slice_shape[1]:
            raise SetupError(f"max_image_size must be the tower's {self.slice_shape[1]}, got {edge}")
        return processor

    @cached_property
    def _levels(self) -> torch.Tensor:
        """[3 * 256]: what the processor makes of each 8-bit value in each channel."""
        processor = self.image_processor
        levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if processor.do_rescale:
            levels = processor.rescale(levels, processor.rescale_factor)
        if processor.do_normalize:
            levels = processor.normalize(levels, processor.image_mean, processor.image_std)
        return torch.tensor(levels, dtype=torch.float32, device=self.device).flatten()

    def _normalise(self, tiles: torch.Tensor) -> torch.Tensor:
        channel_starts = torch.arange(0, 3 * 256, 256, dtype=torch.int32, device=tiles.device)[:, None, None]
        return self._levels.index_select(0, (tiles + channel_starts).flatten()).view(tiles.shape)


def _grid(height: int, width: int, edge: int) -> tuple[int, int]:
    """Rounds the long side up to whole tiles, scales the short side with it, and rounds that up too."""
    ratio = width / height
    if width >= height:
        columns = math.ceil(width / edge)
        return max(1, math.ceil(int(columns * edge / ratio) / edge)), columns
    rows = math.ceil(height / edge)
    return rows, max(1, math.ceil(int(rows * edge * ratio) / edge))


def _whole_tile_positions(config: Any) -> torch.Tensor:
    """The position ids that transformers gives an unpadded tile. Its rounding makes them no plain range."""
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

    embeddings = Idefics3VisionEmbeddings(config)
    seen: list[torch.Tensor] = []

    def record(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        seen.append(arguments[0])

    embeddings.position_embedding.register_forward_pre_hook(record)
    side = config.image_size // config.patch_size
    with torch.no_grad():
        embeddings(torch.zeros(1, 3, config.image_size, config.image_size), torch.ones(1, side, side).bool())
    return seen[0]
