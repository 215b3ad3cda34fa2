"""What the drafters that run a network have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from draftline.models.cache import CacheShape, KVCache
from draftline.rounds.batch_state import Board
from draftline.rounds.inputs import Inputs
from draftline.rounds.spec import Shape
from draftline.rounds.stages import CacheCost


class NetworkDrafter(ABC):
    def __init__(
        self, table: torch.Tensor, cache_shape: CacheShape, make_rope: Callable[[int], Any], hook: str | None
    ) -> None:
        self._table, self._cache_shape, self._make_rope, self._hook = table, cache_shape, make_rope, hook

    def cache_cost(self) -> CacheCost:
        return CacheCost.on(self._table.device, self._cache_shape.block_bytes)

    def attach(self, board: Board, blocks: int) -> None:
        self._board = board
        self._rope = self._make_rope(board.spec.capacity)
        self._inputs = Inputs(board, self._table, self._rope, self._hook, for_drafter=True)
        self.cache = KVCache(self._cache_shape, blocks, board.device)

    def propose(self, shape: Shape) -> None:
        self._board.graphs.run("draft", shape, self._propose)

    @abstractmethod
    def _propose(self, shape: Shape) -> None: ...

    def _pick(self, shape: Shape, logits: torch.Tensor, token_ids: torch.Tensor | None, step: int) -> torch.Tensor:
        """Writes draft number `step`, chosen with the very noise that the target will add at its position."""
        board = self._board
        if shape.sampled:
            places = board.locate(board.index(shape).drafting_index([step]))
            board.kernels.perturb(logits, board.sampling, places.slots, places.positions, token_ids)
        batch = board.batch[shape.unfinished : shape.batch_size]
        return board.kernels.pick_drafts(board.history, batch, logits, token_ids, step)
