"""A prompt as the engine takes it. Nothing from here down knows about images."""

from dataclasses import dataclass, replace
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
    spans: tuple[range, ...] = ()
    """Positions of `rows` that see each other. The engine finds them, by `with_spans`."""

    def __len__(self) -> int:
        return len(self.ids)

    def with_spans(self, token: int | None) -> "Prompt":
        """Each run of `token` among the given rows becomes one."""
        if token is None or self.rows is None:
            return self
        edges = np.flatnonzero(np.diff(self.ids[: len(self.rows)] == token, prepend=False, append=False))
        return replace(self, spans=tuple(range(*pair) for pair in edges.reshape(-1, 2).tolist()))

    def last_keys(self, start: int, end: int) -> np.ndarray:
        """How far each of these positions sees."""
        keys = np.arange(start, end, dtype=np.int32)
        for span in self.spans:
            keys[max(span.start - start, 0) : max(span.stop - start, 0)] = span[-1]
        return keys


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
