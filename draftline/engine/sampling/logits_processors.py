"""Changes to logits that depend on the text so far. `text` is [rows, n], right-aligned, with -1 for no id."""

from typing import NamedTuple

import torch

from draftline.engine.request import Request
from draftline.kernels.records import upload

_ANY = -2


def penalise(logits: torch.Tensor, text: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    """`penalties` is [rows, 3]: repetition, presence, frequency."""
    penalised = logits.clone()
    penalise_rows(penalised, torch.arange(len(logits), device=logits.device), text, penalties)
    return penalised


def penalise_rows(logits: torch.Tensor, rows: torch.Tensor, text: torch.Tensor, penalties: torch.Tensor) -> None:
    """In place. It reads only the text's ids, so its memory does not grow with the vocabulary."""
    repetition, presence, frequency = penalties.split(1, dim=1)
    ordered = text.sort(dim=1).values
    ids = ordered.clamp(min=0)  # "No id" rewrites id 0 with the value that is due there.
    counts = torch.searchsorted(ordered, ids, right=True) - torch.searchsorted(ordered, ids)
    scores = logits[rows[:, None], ids]
    repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
    logits[rows[:, None], ids] = torch.where(counts > 0, repeated - presence - frequency * counts, scores)


def fixed_bias(request: Request, vocab_size: int, device: torch.device) -> torch.Tensor | None:
    """The request's bias, with its one-token bad words."""
    values = request.logit_bias | {word[0]: -torch.inf for word in request.bad_ids if len(word) == 1}
    if not values:
        return None
    bias = torch.zeros(vocab_size)
    bias[list(values)] = torch.tensor(list(values.values()), dtype=torch.float32)
    return upload(bias, device, torch.float32)


class BadWords(NamedTuple):
    """Those of two tokens or more."""

    beginnings: torch.Tensor
    endings: torch.Tensor

    @classmethod
    def of(cls, request: Request, device: torch.device) -> "BadWords | None":
        words = [word for word in request.bad_ids if len(word) > 1]
        if not words:
            return None
        longest = max(map(len, words))
        table = upload([[_ANY] * (longest - len(word)) + list(word) for word in words], device, torch.int64)
        return cls(table[:, :-1], table[:, -1])

    def ban(self, logits: torch.Tensor, text: torch.Tensor) -> None:
        """`text` is as wide as `beginnings`."""
        begun = ((text[:, None] == self.beginnings) | (self.beginnings == _ANY)).all(dim=2)
        logits.scatter_add_(1, self.endings.expand(len(logits), -1), torch.where(begun, -torch.inf, 0.0))
