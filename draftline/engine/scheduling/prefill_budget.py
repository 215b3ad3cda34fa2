"""Shares a round's tokens among the prompts that wait for their prefill."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

_LONGEST_ROUND = 1.5
"""Times that of a full chunk at a prompt's start."""
_MOST_WEIGHT = 8
_TILE_ROWS = 128


def attention_break_even(hidden_size: int) -> int:
    """The position at which a token's attention, 4 H operations a key, costs as much as its products' 24 H²."""
    return 6 * hidden_size


@dataclass
class PrefillBudget:
    """Of one round. If others wait for the round, a token deep in a prompt counts several times, so that rounds last
    about equally long throughout. A prompt that has the round to itself goes in full chunks, which is quickest."""

    left: int
    break_even: float
    num_tokens: int
    """The round's tokens so far, those of decoding included."""
    room: int = sys.maxsize
    """The tokens that the round can still hold. Only a span goes beyond the budget, and then up to this."""

    def fits(self, position: int, count: int) -> bool:
        return count * self._weight(position) <= self.left

    def take(self, position: int, wanted: int, keep: int = 0, spans: Iterable[range] = ()) -> int:
        """How many tokens from `position` on the chunk may have, if `keep` of the budget must stay. No span is cut."""
        weight, before, available = self._weight(position), self.left, self.left - keep
        count = min(wanted, -(-available // weight))
        self.left -= min(count * weight, available)
        if weight > 1 and _TILE_ROWS <= count < wanted:
            count -= (self.num_tokens + count) % _TILE_ROWS
        for span in spans:
            if span.start < position + count < span.stop:
                whole = span.stop - position
                count = span.start - position if span.start > position else whole * (whole <= self.room)
                self.left = min(before - min(count * weight, available), max(self.room - count, 0))
        self.num_tokens, self.room = self.num_tokens + count, self.room - count
        return count

    def _weight(self, position: int) -> int:
        """A power of two, since the matrix products run in whole waves of tiles."""
        weight = 1
        while self.num_tokens and weight < _MOST_WEIGHT and 1 + position / self.break_even > _LONGEST_ROUND * weight:
            weight *= 2
        return weight
