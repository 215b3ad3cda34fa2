"""What a caller may send as a prompt. No tensor has a batch dimension."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from draftline.chat.options import NO_OPTIONS, ChatOptions
from draftline.prompts.prompt import EmbeddingEdits


@dataclass(frozen=True, eq=False)
class PromptInput:
    """Exactly one of `text`, `messages` and `input_ids`/`input_embeds` gives the prompt."""

    text: str | None = None
    """Raw prompt. With images and no image marker, it becomes one user turn."""
    messages: str | None = None
    """JSON chat messages."""
    images: Sequence[bytes] | None = None
    """Image files: raw, base64 or data URLs."""
    image_pixels: torch.Tensor | None = None
    """uint8 [n, h, w, 3]."""
    pixel_values: torch.Tensor | None = None
    """[n, 3, h, w], already resized and normalised."""
    input_ids: torch.Tensor | None = None
    """[L]; -1 marks a row with no id."""
    input_embeds: torch.Tensor | None = None
    """[L, H]: the final rows."""
    position_ids: torch.Tensor | None = None
    """[3, L]: multimodal RoPE positions."""
    layer_embeds: torch.Tensor | None = None
    """[n, L, H]: added to the outputs of the first n layers."""
    image_features: torch.Tensor | None = None
    """[rows, H], computed by the caller; they fill the image placeholders in order."""
    prompt_embedding_table: torch.Tensor | None = None
    """[rows, H]: the id `vocab_size + i` takes row i."""
    text_weights: torch.Tensor | None = None
    """[L]: each row is `text_weight * token row + feature_weight * feature row`."""
    feature_weights: torch.Tensor | None = None
    """[L]."""
    edits: EmbeddingEdits | None = None
    add_special_tokens: bool | None = None
    """None adds them to raw text, and leaves a chat to its template."""
    chat_options: ChatOptions = NO_OPTIONS
    chat_tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    """What `chat_options` was read from, for a stage in another process."""
    may_exceed_context: bool = False
    """For a prompt that is only counted."""

    @property
    def pictures(self) -> Sequence[bytes] | torch.Tensor:
        """The images, in whichever of the three forms they came."""
        forms = (self.images, self.image_pixels, self.pixel_values)
        return next((form for form in forms if form is not None and len(form)), ())
