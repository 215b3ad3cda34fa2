"""Drafts by looking the latest tokens up in the sequence's own text."""

import torch

from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape
from draftline.rounds.stages import CacheCost

_LONGEST_MATCH = 4


class NgramDrafter:
    """Continues the longest, then latest, earlier occurrence of the sequence's ending."""

    def cache_cost(self) -> CacheCost:
        return CacheCost("cpu", 0, 0)

    def attach(self, board: Board, blocks: int) -> None:
        self._board = board

    def propose(self, shape: Shape) -> None:
        if shape.proposals and shape.unfinished < shape.batch_size:
            self._board.graphs.run("draft", shape, self._propose)

    def _propose(self, shape: Shape) -> None:
        board = self._board
        slots = board.batch[shape.unfinished : shape.batch_size]
        lengths = board.history.lengths[slots, None].long().clamp(min=1)
        # A CPU can afford to look at the lengths; a graph must cover any.
        text = board.tokens[slots, : int(lengths.max()) if board.device.type == "cpu" else None]
        places = torch.arange(text.shape[1], device=text.device)
        matching, matched = places < lengths - 1, torch.zeros_like(text)
        for back in range(_LONGEST_MATCH):
            wanted = text.gather(1, (lengths - 1 - back).clamp(min=0))
            matching = matching & (text.roll(back, dims=1) == wanted) & (wanted >= 0) & (places >= back)
            matched += matching
        score, end = (matched * len(places) + places).max(dim=1, keepdim=True)

        steps = torch.arange(shape.proposals or 0, device=text.device)
        period = (lengths - 1 - end).clamp(min=1)  # A match near the end repeats itself.
        drafts = text.gather(1, (end + 1 + steps % period).clamp(max=len(places) - 1))
        offered = (score >= len(places)) & (steps < board.history.draft_limit[slots, None])
        board.tokens[slots[:, None], lengths + steps] = torch.where(offered, drafts, -1)
