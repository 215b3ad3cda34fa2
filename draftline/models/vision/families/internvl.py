"""InternVL in transformers' format: tiles in the nearest aspect ratio, then a thumbnail."""

import torch
import transformers
from PIL import Image
from torch import nn

from draftline.models.vision.family import Family, ImageLayout, Projection, Tower, with_sdpa
from draftline.models.vision.projections import PixelShuffle
from draftline.models.vision.weights import Weights


class InternVL(Family):
    """A layout's height counts the tiles after the first; its width is 0."""

    @property
    def slice_shape(self) -> tuple[int, int, int]:
        height, width = self.config.vision_config.image_size
        return 3, height, width

    def layout(self, height: int, width: int) -> ImageLayout:
        side = self.slice_shape[1] // self.config.vision_config.patch_size[0] // self._shuffle_factor
        return ImageLayout(height + 1, (height + 1) * side**2, height, 0)

    def image_text(self, layout: ImageLayout, placeholder: str) -> str:
        return f"<img>{placeholder * layout.rows}</img>"

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        tiles = self.image_processor(self.shrink(image), crop_to_patches=True, return_tensors="pt").pixel_values
        return tiles, self.layout(len(tiles) - 1, 0)

    def load_tower(self) -> Tower:
        config = with_sdpa(self.config.vision_config)
        tower = self.load(lambda: transformers.InternVLVisionModel(config), "vision_tower", self.tower_weights())
        layer = self.config.vision_feature_layer
        dropped = 1 if self.config.vision_feature_select_strategy == "default" else 0

        def encode(pixels: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
            output = tower(pixels, output_hidden_states=layer != -1)
            return (output.last_hidden_state if layer == -1 else output.hidden_states[layer])[:, dropped:]

        return encode

    def load_projection(self) -> Projection:
        from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector

        weights = self.projector_weights()
        mlp = self.load(lambda: InternVLMultiModalProjector(self.config), "multi_modal_projector", weights)
        return nn.Sequential(PixelShuffle(self._shuffle_factor), mlp)

    def tower_weights(self) -> Weights:
        return self.checkpoint

    def projector_weights(self) -> Weights:
        return self.checkpoint

    @property
    def _shuffle_factor(self) -> int:
        return round(1 / self.config.downsample_ratio)
