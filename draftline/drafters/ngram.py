"""Drafts by looking the latest tokens up in the sequence's own text."""

import torch

from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost


class NgramDrafter:
    """Continues the longest, then latest, earlier occurrence of the sequence's ending."""

    def cache_cost(self) -> CacheCost:
        return CacheCost("cpu", 0, 0)

    def attach(self, state: BatchState, blocks: int) -> None:
        self._state = state

    def propose(self, spec: RoundSpec) -> None:
        if spec.proposals and spec.unfinished < spec.batch_size:
            self._state.graphs.run("draft", spec, self._propose)

    def _propose(self, spec: RoundSpec) -> None:
        state = self._state
        slots = state.batch[spec.unfinished : spec.batch_size]
        lengths = state.history.lengths[slots, None].long().clamp(min=1)
        end = state.kernels.match_ending(state.history, slots)[:, None]
        steps = torch.arange(spec.proposals or 0, device=state.device)
        period = lengths - 1 - end  # A match near the end repeats itself.
        drafts = state.tokens[slots[:, None], end + 1 + steps % period]
        offered = (end >= 0) & (steps < state.history.draft_limit[slots, None])
        state.tokens[slots[:, None], lengths + steps] = torch.where(offered, drafts, -1)
