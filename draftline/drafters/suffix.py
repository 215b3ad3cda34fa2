"""Drafts the rest of a passage that a sequence is repeating, over the drafts that it has.

The host finds the passage (`engine/scheduling/suffix_match.py`), but is some rounds behind. So this finds the
sequence's place in it. It runs after the drafter, and only while some sequence has a passage.
"""

import torch

from draftline.rounds.batch_config import PASSAGE_BEHIND, PASSAGE_TOKENS
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class SuffixDrafter:
    def __init__(self, state: BatchState) -> None:
        self._state = state
        self._numbers = torch.arange(PASSAGE_TOKENS, device=state.device)
        self._latest = torch.arange(-PASSAGE_BEHIND, 0, device=state.device)
        self._tokens_after = -1 - self._latest

    def propose(self, spec: RoundSpec) -> None:
        self._state.graphs.run("suffix", spec, self._propose)

    def _propose(self, spec: RoundSpec) -> None:
        state, count = self._state, spec.proposals or 0
        slots = state.batch[: spec.batch_size, None].long()
        lengths = state.history.lengths[slots].clamp(min=0)
        least, known_length, most, passage = state.passages[: spec.batch_size].split([1, 1, 1, PASSAGE_TOKENS], dim=1)
        ending = state.tokens[slots, (lengths + self._latest).clamp(min=0)]
        agrees = passage[:, :-count].unfold(1, PASSAGE_BEHIND, 1) == ending[:, None]
        matched = torch.where(agrees, PASSAGE_BEHIND, self._tokens_after).amin(dim=2)
        # Of equal matches, as in a table's rows, the nearest to where plain copying has led.
        detour = (self._numbers[: matched.shape[1]] - (lengths - known_length)).abs()
        best = (matched * PASSAGE_TOKENS - detour).argmax(dim=1, keepdim=True)
        drafts = passage.gather(1, best + self._numbers[PASSAGE_BEHIND : PASSAGE_BEHIND + count])
        is_taken = (matched.gather(1, best) >= least) & (drafts >= 0) & (drafts < state.config.vocab_size)
        is_taken &= self._numbers[:count] < most
        places = lengths + self._numbers[:count]
        state.tokens[slots, places] = torch.where(is_taken, drafts, state.tokens[slots, places])
        state.kernels.report_drafts(state.history, state.batch[: spec.batch_size], state.report)  # For the guides.
