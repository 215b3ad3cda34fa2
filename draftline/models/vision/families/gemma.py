"""Gemma 3, with one square of SigLIP patches, and Gemma 4, with patches at the image's own aspect ratio."""

import torch
import transformers
from PIL import Image

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.family import Family, ImageLayout, Projection, Tower, with_sdpa


class _Gemma(Family):
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(settings, checkpoint)
        if not LanguageCheckpoint(checkpoint).is_native:
            raise SetupError(
                "the tokens of an image see each other only on Draftline's own decoder, which does not cover "
                f"{checkpoint.name}; set vision.enabled = false"
            )

    def _tower(self) -> torch.nn.Module:
        config = with_sdpa(self.config.vision_config)
        return self.load(lambda: transformers.AutoModel.from_config(config), "vision_tower")


class Gemma3(_Gemma):
    template_marker = "<start_of_image>"

    @property
    def slice_shape(self) -> tuple[int, int, int]:
        edge = self.config.vision_config.image_size
        return 3, edge, edge

    def layout(self, height: int, width: int) -> ImageLayout:
        return ImageLayout(1, self.config.mm_tokens_per_image, 0, 0)

    def image_text(self, layout: ImageLayout, placeholder: str) -> str:
        return f"\n\n<start_of_image>{placeholder * layout.rows}<end_of_image>\n\n"

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        # transformers' processor also leaves it off, whatever the file says, unless a call asks for it.
        output = self.image_processor(self.shrink(image), do_pan_and_scan=False, return_tensors="pt")
        return output.pixel_values, self.layout(0, 0)

    def load_tower(self) -> Tower:
        tower = self._tower()
        return lambda pixels, _: tower(pixels).last_hidden_state

    def load_projection(self) -> Projection:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        return self.load(lambda: Gemma3MultiModalProjector(self.config), "multi_modal_projector")


class Gemma4(_Gemma):
    """A slice is the square of patches that are pooled into one embedding. A layout's height and width count them."""

    is_tiled = False

    @property
    def slice_shape(self) -> tuple[int, int, int]:
        return 3, self._pooled * self._patch, self._pooled * self._patch

    def layout(self, height: int, width: int) -> ImageLayout:
        if max(height, width) > (most := self.config.vision_config.position_embedding_size // self._pooled):
            raise InvalidRequest(f"an image's edge may have {most * self.slice_shape[1]} pixels at most")
        return ImageLayout(height * width, height * width, height, width)

    def image_text(self, layout: ImageLayout, placeholder: str) -> str:
        return f"<|image>{placeholder * layout.rows}<image|>"

    def slice_image(self, image: Image.Image) -> tuple[torch.Tensor, ImageLayout]:
        output = self.image_processor(self.shrink(image), return_tensors="pt")
        columns, rows = (output.image_position_ids[0].amax(0) + 1).tolist()
        patches = output.pixel_values[0, : rows * columns].view(rows, columns, self._patch, self._patch, 3)
        return self.slice_normalised(patches.permute(4, 0, 2, 1, 3).reshape(3, rows * self._patch, -1))

    def slice_normalised(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ImageLayout]:
        edge = self.slice_shape[1]
        if pixels.shape[1] % edge or pixels.shape[2] % edge:
            raise InvalidRequest(f"the edges of pixel_values must be multiples of {edge}, got {list(pixels.shape[1:])}")
        squares = pixels.unfold(1, edge, edge).unfold(2, edge, edge)
        return squares.permute(1, 2, 0, 3, 4).reshape(-1, *self.slice_shape), self.layout(*squares.shape[1:3])

    def load_tower(self) -> Tower:
        tower, pooled, patch = self._tower(), self._pooled, self._patch

        def encode(squares: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
            grid = squares.view(layout.height, layout.width, 3, pooled, patch, pooled, patch)
            patches = grid.permute(0, 3, 1, 5, 4, 6, 2).reshape(1, -1, 3 * patch**2)
            numbers, columns = torch.arange(patches.shape[1], device=self.device), layout.width * pooled
            positions = torch.stack([numbers % columns, numbers // columns], dim=1)
            return tower(patches, positions[None]).last_hidden_state.view(len(squares), 1, -1)

        return encode

    def load_projection(self) -> Projection:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        config = self.config
        return self.load(lambda: Gemma4MultimodalEmbedder(config.vision_config, config.text_config), "embed_vision")

    @property
    def _patch(self) -> int:
        return self.config.vision_config.patch_size

    @property
    def _pooled(self) -> int:
        return self.config.vision_config.pooling_kernel_size
