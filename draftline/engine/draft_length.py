"""Chooses the draft length that gives the most tokens per second, from what rounds have cost and yielded."""

import statistics
from collections import defaultdict, deque
from collections.abc import Iterable

_LADDER = (0, 1, 3, 5, 8)
_ROUNDS_PER_CHOICE = 4
_CHOICES_PER_PROBE = 64
_SAMPLES_TO_TRUST = 3
_MEMORY = 0.995
"""How much of the past counts after each sequence's round."""


class DraftLengthPolicy:
    def __init__(self, longest: int) -> None:
        self.lengths = sorted({min(length, longest) for length in (*_LADDER, longest)})
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=7))
        # Per position: how often it was reached and how often accepted, with a hopeful prior.
        self._reached, self._accepted = [4.0] * longest, [2.8] * longest
        self._rounds = self._batch = self._length = 0

    @property
    def latest(self) -> int:
        return self._length

    def choose(self, batch: int) -> int:
        """`batch` is a size class, within which rounds cost alike."""
        choices, within = divmod(self._rounds, _ROUNDS_PER_CHOICE)
        self._rounds += 1
        if within and batch == self._batch:
            return self._length
        best = max(self.lengths, key=lambda length: self._expected_tokens(length) / self._cost(batch, length))
        probes, since_probe = divmod(choices + 1, _CHOICES_PER_PROBE)
        if not since_probe:  # Costs and text drift, so a neighbour gets another chance now and then.
            rung = self.lengths.index(best)
            best = self.lengths[rung + 1 if rung == 0 or (probes % 2 and best != self.lengths[-1]) else rung - 1]
        self._batch, self._length = batch, best
        return best

    def record_cost(self, batch: int, length: int, seconds: float) -> None:
        self._seconds[batch, length].append(seconds)

    def record_acceptance(self, outcomes: Iterable[tuple[int, int]]) -> None:
        """Each outcome is how many drafts a sequence asked for, and how many were accepted."""
        for asked, accepted in outcomes:
            for position in range(min(asked, accepted + 1)):
                self._reached[position] = self._reached[position] * _MEMORY + 1
                self._accepted[position] = self._accepted[position] * _MEMORY + (position < accepted)

    def _expected_tokens(self, length: int) -> float:
        total = survival = 1.0
        for position in range(length):
            survival *= self._accepted[position] / self._reached[position]
            total += survival
        return total

    def _cost(self, batch: int, length: int) -> float:
        """Until a length is measured it gets the lowest cost it could have, so that it is tried if it could win."""
        if len(self._seconds[batch, length]) >= _SAMPLES_TO_TRUST:
            return statistics.median(self._seconds[batch, length])
        bounds = [
            statistics.median(samples) * min(1, (length + 1) / (other + 1))
            for other in self.lengths
            if len(samples := self._seconds[batch, other]) >= _SAMPLES_TO_TRUST
        ]
        return max(bounds, default=1 + length / 8)
