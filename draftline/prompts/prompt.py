"""A prompt as the engine takes it. Nothing from here down knows about images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import xxhash

NO_ID = -1


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: np.ndarray
    """int32 [L]; NO_ID marks a row that no token stands for."""
    rows: torch.Tensor | None = None
    """[R, H] on the CPU, R <= L: the final embeddings of the first R positions. Later ids are looked up."""
    position_ids: np.ndarray | None = None
    """int32 [3, R]: multimodal RoPE positions. Later tokens count on from the largest."""
    layer_rows: torch.Tensor | None = None
    """[n, R, H] on the CPU: added to the outputs of the first n layers."""

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False)
class EmbeddingEdits:
    """Changes to the embedding table for one request: row = keep * table row + given row."""

    ids: torch.Tensor
    """int64 [n], ascending, each once."""
    rows: torch.Tensor
    """float32 [n, H]."""
    keep: torch.Tensor
    """float32 [n]: 0 replaces the table's row, 1 adds to it."""

    @cached_property
    def digest(self) -> bytes:
        parts = (part.contiguous().numpy().tobytes() for part in (self.ids, self.rows, self.keep))
        return xxhash.xxh3_128_digest(b"".join(parts))
