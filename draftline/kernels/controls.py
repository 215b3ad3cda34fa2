"""The arguments of the kernels that apply requests' controls to logits. Each tensor has an entry per slot."""

from typing import NamedTuple

import torch

BIASED, PENALISED, SCORED, GUIDED = 1, 2, 4, 8
ANY_TOKEN = -2
MAX_TOP_LOG_PROBS = 64


class Controls(NamedTuple):
    flags: torch.Tensor
    repetition: torch.Tensor
    presence: torch.Tensor
    frequency: torch.Tensor
    top_count: torch.Tensor
    """How many of the likeliest tokens to report."""
    guide: torch.Tensor
    """A number that tells the sequence's masks from those of the slot's earlier ones."""
    ban_count: torch.Tensor
    ban_width: torch.Tensor
    ban_addresses: torch.Tensor
    """Of an int32 [count, width] table. A ban is the position at which it ends, the token, and the tokens that
    must come before it, the latest first, padded with ANY_TOKEN."""
    bias: torch.Tensor
    """float32 [slots, vocabulary]."""
    counts: torch.Tensor
    """int32 [slots, vocabulary]: how often each token is in the text that penalties count."""


class Masks(NamedTuple):
    """The tokens that guides allow. The host writes them while the target runs, and a GPU reads them in place."""

    bits: torch.Tensor
    """int32 [slots, nodes + 1, words]. The last is for the token after a prefill."""
    stamps: torch.Tensor
    patience: torch.Tensor
    """int32 [1], on the device: how many more times to read a stamp that is out of date."""


def stamp(guide: int, length: int) -> int:
    """Says that the slot's masks are those for this sequence, at this length."""
    return guide << 32 | length
