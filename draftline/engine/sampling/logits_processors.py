"""A request's bias, penalties, bad words and minimum length, as the tables that the kernels read."""

from typing import NamedTuple

import numpy as np
import torch

from draftline.engine.request import Penalties, Request
from draftline.kernels.controls import ANY_TOKEN

_FOR_EVER = 2**31 - 1


class LogitsProcessors(NamedTuple):
    bias: torch.Tensor | None
    """With the one-token bad words."""
    penalties: Penalties | None
    bans: torch.Tensor | None
    """Longer bad words, and the end tokens until `min_tokens`."""

    @classmethod
    def of(cls, request: Request, end_ids: frozenset[int], vocab_size: int) -> "LogitsProcessors | None":
        """None if the request leaves its logits alone."""
        penalties = request.penalties if request.penalties.active else None
        processors = cls(_bias(request, vocab_size), penalties, _bans(request, end_ids))
        return None if all(part is None for part in processors) else processors

    def counts(self, text: np.ndarray, prompt_length: int, vocab_size: int) -> torch.Tensor:
        """How often each token is in the part of `text` that the penalties look at."""
        assert self.penalties
        counted = text if self.penalties.include_prompt else text[prompt_length:]
        return torch.from_numpy(np.bincount(counted[counted >= 0], minlength=vocab_size).astype(np.int32))


def _bias(request: Request, vocab_size: int) -> torch.Tensor | None:
    values = request.logit_bias | {word[0]: -np.inf for word in request.bad_ids if len(word) == 1}
    if not values:
        return None
    bias = np.zeros(vocab_size, dtype=np.float32)
    bias[list(values)] = list(values.values())
    return torch.from_numpy(bias)


def _bans(request: Request, end_ids: frozenset[int]) -> torch.Tensor | None:
    bans = [[_FOR_EVER, *reversed(word)] for word in request.bad_ids if len(word) > 1]
    if request.min_tokens:
        bans += [[min(len(request.prompt) + request.min_tokens, _FOR_EVER), end] for end in end_ids]
    if not bans:
        return None
    width = max(map(len, bans))
    return torch.tensor([ban + [ANY_TOKEN] * (width - len(ban)) for ban in bans], dtype=torch.int32)
