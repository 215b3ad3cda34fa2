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
        self._root = xxhash.xxh3_128_digest(salt, _SEED)
        self._given = _given_digests(prompt)
        self._prompt_keys = self._extend([], prompt.ids)

    def of(self, ids: np.ndarray) -> list[bytes]:
        """The keys of the full blocks of `ids`, which are the prompt's, continued or cut short."""
        return self._extend(self._prompt_keys[: len(ids) // PAGE], ids)

    def _extend(self, keys: list[bytes], ids: np.ndarray) -> list[bytes]:
        data, size, key = ids.tobytes(), PAGE * ids.itemsize, keys[-1] if keys else self._root
        for page in range(len(keys), len(ids) // PAGE):
            given = self._given[page] if page < len(self._given) else b""
            keys.append(key := xxhash.xxh3_128_digest(key + data[page * size : (page + 1) * size] + given, _SEED))
        return keys


def _given_digests(prompt: Prompt) -> list[bytes]:
    """For each block that holds given embeddings, of those and of what came with them."""
    if prompt.rows is None:
        return []
    positions = None if prompt.position_ids is None else np.ascontiguousarray(prompt.position_ids.T)
    arrays = [_bytes_by_position(prompt.rows), _bytes_by_position(prompt.layer_rows, position_axis=1), positions]
    # A block's entries depend on all of a span that starts in it. The blocks after it are chained to its key.
    digests, ends = [], {span.start // PAGE * PAGE: span.stop for span in prompt.spans}
    for start in range(0, len(prompt.rows), PAGE):
        parts = [array[start : max(start + PAGE, ends.get(start, 0))] for array in arrays if array is not None]
        # The shapes tell embeddings from positions, and say how many positions have each.
        digest = xxhash.xxh3_128(repr([part.shape for part in parts]).encode(), _SEED)
        for part in parts:
            digest.update(part.data)
        digests.append(digest.digest())
    return digests


def _bytes_by_position(rows: torch.Tensor | None, position_axis: int = 0) -> np.ndarray | None:
    return None if rows is None else rows.movedim(position_axis, 0).contiguous().view(torch.uint8).numpy()
