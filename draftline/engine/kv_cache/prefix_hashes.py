"""Names each block of a sequence by everything that its cache entries depend on."""

import os

import numpy as np
import torch
import xxhash

from draftline.kernels.records import PAGE
from draftline.prompts.prompt import Prompt

# Secret, so that no request can be built to collide with another's blocks.
_SEED = int.from_bytes(os.urandom(8))


class PrefixHashes:
    def __init__(self, prompt: Prompt, salt: bytes) -> None:
        """`salt` stands for what else changes the entries, such as the request's edits."""
        self._prompt, self._salt = prompt, salt
        self._rows = [_bytes_by_position(prompt.rows), _bytes_by_position(prompt.layer_rows, position_axis=1)]
        self._prompt_keys = self._extend([], prompt.ids)

    def of(self, ids: np.ndarray) -> list[bytes]:
        """The keys of the full blocks of `ids`, which are the prompt's, continued or cut short."""
        return self._extend(self._prompt_keys[: len(ids) // PAGE], ids)

    def _extend(self, keys: list[bytes], ids: np.ndarray) -> list[bytes]:
        positions = self._prompt.position_ids
        for start in range(len(keys) * PAGE, len(ids) - PAGE + 1, PAGE):
            block = slice(start, start + PAGE)
            parts = [ids[block], *(rows[block] for rows in self._rows if rows is not None)]
            if positions is not None:
                parts.append(np.ascontiguousarray(positions[:, block]))
            # The shapes tell rows from positions, and say how many positions have each.
            digest = xxhash.xxh3_128(
                (keys[-1] if keys else self._salt) + repr([p.shape for p in parts]).encode(), _SEED
            )
            for part in parts:
                digest.update(part.tobytes())
            keys.append(digest.digest())
        return keys


def _bytes_by_position(rows: torch.Tensor | None, position_axis: int = 0) -> np.ndarray | None:
    return None if rows is None else rows.movedim(position_axis, 0).contiguous().view(torch.uint8).numpy()
