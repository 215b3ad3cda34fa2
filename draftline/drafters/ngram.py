"""Drafts by looking the latest tokens up in the sequence's own text."""

import torch

from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost

_LONGEST_MATCH = 4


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
        # A CPU can afford to look at the lengths; a graph must cover any.
        text = state.tokens[slots, : int(lengths.max()) if state.device.type == "cpu" else None]
        places = torch.arange(text.shape[1], device=text.device)
        matching, matched = places < lengths - 1, torch.zeros_like(text)
        for back in range(_LONGEST_MATCH):
            wanted = text.gather(1, (lengths - 1 - back).clamp(min=0))
            matching = matching & (text.roll(back, dims=1) == wanted) & (wanted >= 0) & (places >= back)
            matched += matching
        score, end = (matched * len(places) + places).max(dim=1, keepdim=True)

        steps = torch.arange(spec.proposals or 0, device=text.device)
        period = (lengths - 1 - end).clamp(min=1)  # A match near the end repeats itself.
        drafts = text.gather(1, (end + 1 + steps % period).clamp(max=len(places) - 1))
        offered = (score >= len(places)) & (steps < state.history.draft_limit[slots, None])
        state.tokens[slots[:, None], lengths + steps] = torch.where(offered, drafts, -1)
