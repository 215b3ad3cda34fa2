"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: patches at the image's own size, with multimodal RoPE."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import nn

from draftline.errors import InvalidRequest
from draftline.models.vision.family import Family, ImageLayout, Projection, Tower, with_sdpa

_TOWER_CLASSES = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}


class QwenVL(Family):
    """A slice is one patch, its frames stacked. A layout's height and width count merged patches."""

    is_tiled = False

    @property
    def slice_shape(self) -> tuple[int, int, int]:
        vision = self.config.vision_config
        return 3, vision.temporal_patch_size * vision.patch_size, vision.patch_size

    def layout(self, height: int, width: int) -> ImageLayout:
        return ImageLayout(height * width * self._merge**2, height * width, height, width)

    def marker(self, placeholder: str) -> str:
        return f"<|vision_start|>{placeholder}<|vision_end|>"

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        return self._patches(self.shrink(image))

    def slice_normalised(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ImageLayout]:
        unit = self.config.vision_config.patch_size * self._merge
        if pixels.shape[1] % unit or pixels.shape[2] % unit:
            raise InvalidRequest(f"the edges of pixel_values must be multiples of {unit}, got {list(pixels.shape[1:])}")
        steps = dict.fromkeys(("do_convert_rgb", "do_resize", "do_rescale", "do_normalize"), False)
        return self._patches(pixels.cpu().numpy(), input_data_format="channels_first", **steps)

    def positions(self, ids: torch.Tensor, layouts: Sequence[ImageLayout]) -> torch.Tensor:
        """Text counts up on all three axes. An image holds time still and spreads over the other two."""
        slots = ((ids == self.placeholder_id) | (ids < 0)).nonzero().flatten()
        positions = torch.empty(3, len(ids), dtype=torch.int32)
        done = next_position = 0
        for layout in layouts:
            start, slots = int(slots[0]), slots[layout.rows :]
            positions[:, done:start] = next_position + torch.arange(start - done)
            next_position += start - done
            index = torch.arange(layout.rows)
            grid = torch.stack([torch.zeros_like(index), index // layout.width, index % layout.width])
            done = start + layout.rows
            positions[:, start:done] = next_position + grid
            next_position += max(layout.height, layout.width)
        positions[:, done:] = next_position + torch.arange(len(ids) - done)
        return positions

    def load_tower(self) -> Tower:
        def build() -> nn.Module:
            # transformers keeps the mergers inside the tower. Here they are the projector.
            tower = self._build_tower()
            tower.merger = _Grouped(self._merge**2)
            tower.deepstack_merger_list = nn.ModuleList(_Grouped(self._merge**2) for _ in _deep_mergers(tower))
            return tower

        tower = self.load(build, "visual", spare="merger")

        def encode(patches: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
            grid = torch.tensor([[1, layout.height * self._merge, layout.width * self._merge]], device=self.device)
            output = tower(patches.flatten(1), grid_thw=grid)
            depths = [output.pooler_output, *output.get("deepstack_features", ())]
            return torch.stack([states.reshape(len(patches), -1) for states in depths], dim=1)

        return encode

    def load_projection(self) -> Projection:
        def build() -> nn.Module:
            tower = self._build_tower()
            return nn.ModuleDict({"merger": tower.merger, "deepstack_merger_list": _deep_mergers(tower)})

        loaded = self.load(build, "visual", spare="^(?!.*merger)")
        mergers = [loaded.merger, *loaded.deepstack_merger_list]

        def project(features: torch.Tensor) -> torch.Tensor:
            depths = zip(mergers, features.unbind(1), strict=True)
            return torch.stack([merger(states.contiguous()) for merger, states in depths])

        return project

    def arrange(self, projected: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
        return projected

    @property
    def _merge(self) -> int:
        return self.config.vision_config.spatial_merge_size

    def _patches(self, image: Any, **options: Any) -> tuple[torch.Tensor, ImageLayout]:
        output = self.image_processor(image, return_tensors="pt", **options)
        _, height, width = output.image_grid_thw[0].tolist()
        return output.pixel_values.view(-1, *self.slice_shape), self.layout(height // self._merge, width // self._merge)

    def _build_tower(self) -> Any:
        model_type = self.config.model_type
        modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        return getattr(modeling, _TOWER_CLASSES[model_type])(with_sdpa(self.config.vision_config))


class _Grouped(nn.Module):
    """Stands in for a merger: one embedding for each patch group, which Qwen2.5-VL then puts back in order."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return states.reshape(len(states) // self.size, -1)


def _deep_mergers(tower: nn.Module) -> nn.ModuleList:
    """Qwen3-VL also projects some inner layers' states, for the first layers of the language model."""
    return getattr(tower, "deepstack_merger_list", nn.ModuleList())
