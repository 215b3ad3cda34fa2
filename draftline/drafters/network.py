"""What the drafters that run a network have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from draftline.compat import former_name
from draftline.models.cache import CacheShape, KVCache
from draftline.rounds.batch_state import BatchState
from draftline.rounds.index import Offsets
from draftline.rounds.inputs import Inputs
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost


class NetworkDrafter(ABC):
    _board = former_name("_state")

    def __init__(
        self,
        table: torch.Tensor,
        cache_shape: CacheShape,
        make_rope: Callable[[int], Any],
        hook: str | None,
        embedding_scale: float | None = None,
    ) -> None:
        """The table's `embedding_scale` is the target's, unless it is given."""
        self._embedding_scale = embedding_scale
        self._table, self._cache_shape, self._make_rope, self._hook = table, cache_shape, make_rope, hook

    def cache_cost(self) -> CacheCost:
        return CacheCost.on(self._table.device, self._cache_shape.all_block_bytes)

    def attach(self, state: BatchState, blocks: int) -> None:
        self._state = state
        self._rope = self._make_rope(state.config.capacity)
        self._inputs = Inputs(state, self._table, self._rope, self._hook, for_drafter=True, scale=self._embedding_scale)
        self.cache = KVCache(self._cache_shape, blocks, state.device)

    def propose(self, spec: RoundSpec) -> None:
        self._state.graphs.run("draft", spec, self._propose)

    @abstractmethod
    def _propose(self, spec: RoundSpec) -> None: ...

    def _pick(self, spec: RoundSpec, logits: torch.Tensor, token_ids: torch.Tensor | None, step: int) -> torch.Tensor:
        return pick_draft(self._state, spec, logits, token_ids, step)


def pick_draft(
    state: BatchState, spec: RoundSpec, logits: torch.Tensor, token_ids: torch.Tensor | None, step: int
) -> torch.Tensor:
    """Writes draft number `step`."""
    add_noise(state, spec, logits, token_ids, [step])
    confidence = state.confidence if state.config.needs_confidence(spec.batch_size) else None
    return state.kernels.pick_drafts(state.history, state.batch[: spec.batch_size], logits, token_ids, step, confidence)


def add_noise(
    state: BatchState, spec: RoundSpec, logits: torch.Tensor, token_ids: torch.Tensor | None, steps: Offsets
) -> None:
    """The very noise that the target will add. Each entry has a row for each of `steps`, the drafts before its own."""
    if spec.sampled:
        places = state.locate(state.index(spec).drafting_index(steps))
        state.kernels.perturb(logits, state.sampling, places.slots, places.positions, token_ids)
