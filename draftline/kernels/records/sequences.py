"""What the device keeps of each request."""

from typing import NamedTuple

import torch


class Edits(NamedTuple):
    """Requests' changes to the embedding table: keep * the table's row + the edit's."""

    slots: torch.Tensor
    """Of each row to look up."""
    sets: torch.Tensor
    """By slot; 0 is none."""
    keys: torch.Tensor
    """Ascending: set * `vocab_size` + id."""
    rows: torch.Tensor
    keep: torch.Tensor
    vocab_size: int


class Given(NamedTuple):
    """Embeddings that stand in for the table's."""

    places: torch.Tensor
    """Of each row to look up: its place in `rows`, or -1."""
    rows: torch.Tensor


class SamplingState(NamedTuple):
    """One entry per slot."""

    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    noise_key: torch.Tensor


class History(NamedTuple):
    """Per slot: its tokens, followed by its drafts, followed by -1."""

    tokens: torch.Tensor
    lengths: torch.Tensor
    previous_lengths: torch.Tensor
    """The lengths before the latest commit."""
    rope_shift: torch.Tensor
    draft_limit: torch.Tensor
