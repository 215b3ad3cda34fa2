"""The two interfaces that the loop is written against."""

from typing import NamedTuple, Protocol

import torch

from draftline.models.adapters.projection import Module
from draftline.rounds.batch_state import BatchState
from draftline.rounds.exactness import Exactness
from draftline.rounds.graphs import undisturbed
from draftline.rounds.spec import RoundSpec


class CacheCost(NamedTuple):
    device: str
    block_bytes: int
    free_bytes: int
    sliding_block_bytes: int = 0
    """Of the target's sliding layers, which have a pool of their own."""

    @classmethod
    def on(cls, device: torch.device, block_bytes: int, sliding_block_bytes: int = 0) -> "CacheCost":
        if device.type == "cpu":
            return cls("cpu", block_bytes, 0, sliding_block_bytes)
        with undisturbed():
            torch.cuda.empty_cache()
        return cls(str(device), block_bytes, torch.cuda.mem_get_info(device)[0], sliding_block_bytes)


class Stage(Protocol):
    def cache_cost(self) -> CacheCost: ...

    def attach(self, state: BatchState, blocks: int) -> None:
        """Allocates the cache. Target and drafter have the same blocks."""


class Target(Stage, Protocol):
    def attach(self, state: BatchState, blocks: int, sliding_blocks: int = 0) -> None: ...

    def adaptable_modules(self) -> list[Module]: ...

    def forward(self, spec: RoundSpec) -> None:
        """Applies the inbox and reads the round's tokens; writes `logits`, and `features` if the round drafts."""

    def check_exactness(self) -> Exactness:
        """Overwrites the cache, so it must come before any request."""

    def keep_paths(self, spec: RoundSpec) -> None:
        """Moves the cache entries of each tree's accepted path to their places in the text. It may be put off until
        just before the next `forward`."""


class Drafter(Stage, Protocol):
    def propose(self, spec: RoundSpec) -> None:
        """Catches up with the tokens just committed; writes `spec.proposals` drafts after each sequence."""
