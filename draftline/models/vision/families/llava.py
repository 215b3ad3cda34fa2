"""LLaVA in transformers' format: one square of CLIP or SigLIP patches."""

import math

import torch
import transformers
from PIL import Image

from draftline.errors import SetupError
from draftline.models.vision.family import Family, ImageLayout, Projection, Tower, with_sdpa

_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Llava(Family):
    @property
    def slice_shape(self) -> tuple[int, int, int]:
        edge = self.config.vision_config.image_size
        return 3, edge, edge

    def layout(self, height: int, width: int) -> ImageLayout:
        vision = self.config.vision_config
        if vision.model_type not in _CLASS_TOKENS:
            raise SetupError(f"LLaVA towers must be CLIP or SigLIP, got {vision.model_type}")
        patches = (vision.image_size // vision.patch_size) ** 2
        return ImageLayout(1, patches + _CLASS_TOKENS[vision.model_type] - self._dropped_tokens, 0, 0)

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        layout = self.layout(0, 0)
        if self.image_processor.do_pad:  # Padding a strip to a square multiplies its pixels.
            image = self.shrink(image, math.isqrt(self.settings.limits.max_image_pixels))
        return self.image_processor(self.shrink(image), return_tensors="pt").pixel_values, layout

    def load_tower(self) -> Tower:
        config = with_sdpa(self.config.vision_config)
        config.vision_use_head = False  # SigLIP's pooling head is not used, and not always saved.
        tower = self.load(lambda: transformers.AutoModel.from_config(config), "vision_tower", spare=r"\.head\.")
        chosen = self.config.vision_feature_layer
        layers = [chosen] if isinstance(chosen, int) else chosen

        def encode(pixels: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
            states = tower(pixels, output_hidden_states=True).hidden_states
            return torch.cat([states[layer][:, self._dropped_tokens :] for layer in layers], dim=-1)

        return encode

    def load_projection(self) -> Projection:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        return self.load(lambda: LlavaMultiModalProjector(self.config), "multi_modal_projector")

    @property
    def _dropped_tokens(self) -> int:
        return 1 if self.config.vision_feature_select_strategy == "default" else 0
