"""Chooses the draft length that gives the most tokens per second, from what rounds have cost and yielded."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import accumulate
from operator import mul, truediv

_LADDER = (0, 1, 3, 5, 8)
_ROUNDS_PER_CHOICE = 4
_CHOICES_PER_PROBE = 64
SAMPLES_TO_TRUST, SAMPLES_KEPT = 3, 16
_MOST_UNREAD_OUTCOMES = 512
MEMORY = 0.995
"""How much of the past counts after each sequence's round."""
_CPU_MARGIN = 1.08
"""For what a round's cost does not show: drafts past an answer's end, and sequences that finish apart."""
_CPU_TOKEN_COST, _GPU_TOKENS_PER_ROUND = 0.09, 256


def _typical_cpu_cost(batch: int, length: int) -> float:
    """In reads of the weights, as fitted to SmolVLM-500M on two cores. Only the ratios matter."""
    return 1 + 0.15 * batch + (0.05 * batch if length else 0) + length * (0.13 + _CPU_TOKEN_COST * batch)


def _typical_cost_ratio(batch: int, width: int, length: int, on_cpu: bool) -> float:
    """Of a round that verifies `width` drafts, with no more work for the drafter, to one with `length`."""
    added = batch * (width - length)
    return 1 + (_CPU_TOKEN_COST * added / _typical_cpu_cost(batch, length) if on_cpu else added / _GPU_TOKENS_PER_ROUND)


def _cpu_cost_from(measured: dict[int, float], batch: int, length: int) -> float:
    """On the line through the shortest and the longest length measured, or with the typical slope if they are one."""
    short, long = min(measured), max(measured)
    if short == long:
        return measured[long] * _typical_cpu_cost(batch, length) / _typical_cpu_cost(batch, long)
    slope = max(measured[long] - measured[short], 0) / (long - short)
    return max(measured[long] + slope * (length - long), measured[short] / (short + 1))


def tokens_at(tokens_by_length: list[float], length: int) -> float:
    """A request may name a length that a block drafter cannot fill."""
    return tokens_by_length[min(length, len(tokens_by_length) - 1)]


class DraftLengthPolicy:
    def __init__(self, longest: int, on_cpu: bool = False) -> None:
        self._on_cpu = on_cpu
        self.lengths = sorted({min(length, longest) for length in (*_LADDER, longest)})
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES_KEPT))
        # Per position: how often it was reached and how often accepted, with a hopeful prior.
        self._reached, self._accepted = [4.0] * longest, [2.8] * longest
        self._outcomes: list[tuple[int, int]] = []
        self.tokens_by_length = self._tokens_by_length()
        """What a round is expected to give a sequence. It is replaced, never changed."""
        self._rounds = self._batch = self._length = 0
        self._is_probing = False

    @property
    def latest(self) -> int:
        return self._length

    def choose(self, batch: int, room: int | None = None) -> int:
        """`batch` is a size class, within which rounds cost alike. Drafts past `room` would overrun the answers."""
        choices, within = divmod(self._rounds, _ROUNDS_PER_CHOICE)
        self._rounds += 1
        if within and batch == self._batch:
            return self._length
        self._learn()
        best = max(self.lengths, key=lambda length: self._speed(batch, length, room))
        probes, since_probe = divmod(choices + 1, _CHOICES_PER_PROBE)
        self._is_probing = not since_probe
        if self._is_probing:  # Costs and text drift, so a neighbour gets another chance now and then.
            rung = self.lengths.index(best)
            best = self.lengths[rung + 1 if rung == 0 or (probes % 2 and best != self.lengths[-1]) else rung - 1]
        self._batch, self._length = batch, best
        return best

    def settled_speed(self, batch: int) -> float | None:
        """Tokens per second at the latest length, unless that is being tried."""
        seconds = self._seconds[batch, self._length]
        if self._is_probing or len(seconds) < SAMPLES_TO_TRUST:
            return None
        return self.expected_tokens(self._length) / min(seconds)

    def record_cost(self, batch: int, length: int, seconds: float) -> None:
        self._seconds[batch, length].append(seconds)

    def record_acceptance(self, outcomes: Iterable[tuple[int, int]]) -> None:
        """Each outcome is how many drafts a sequence asked for, and how many were accepted."""
        self._outcomes += outcomes
        if len(self._outcomes) > _MOST_UNREAD_OUTCOMES:
            self._learn()

    def cost_ratio(self, batch: int, width: int, length: int) -> float:
        """Of a wide round to an ordinary one."""
        wide, ordinary = self._seconds[batch, width], self._seconds[batch, length]
        if min(len(wide), len(ordinary)) < SAMPLES_TO_TRUST:
            return _typical_cost_ratio(batch, width, length, self._on_cpu)
        return min(wide) / min(ordinary)

    def _learn(self) -> None:
        alike, self._outcomes = Counter(self._outcomes).items(), []
        for position in range(len(self._reached)):
            reached = sum(count for (asked, accepted), count in alike if position < asked and position <= accepted)
            if not reached:
                break
            share = sum(count for (asked, accepted), count in alike if position < min(asked, accepted)) / reached
            kept = MEMORY**reached
            weight = (1 - kept) / (1 - MEMORY)
            self._reached[position] = self._reached[position] * kept + weight
            self._accepted[position] = self._accepted[position] * kept + weight * share
        self.tokens_by_length = self._tokens_by_length()

    def _tokens_by_length(self) -> list[float]:
        return list(accumulate(accumulate(map(truediv, self._accepted, self._reached), mul), initial=1.0))

    def expected_tokens(self, length: int) -> float:
        return tokens_at(self.tokens_by_length, length)

    def _speed(self, batch: int, length: int, room: int | None) -> float:
        margin = _CPU_MARGIN if self._on_cpu and length else 1
        useful = length if room is None else min(length, room)
        return self.expected_tokens(useful) / self._cost(batch, length) / margin

    def _cost(self, batch: int, length: int) -> float:
        """Until a length is measured it gets the lowest cost it could have, so that it is tried if it could win.
        On a CPU trying drafts in vain takes seconds, so there they get a typical cost."""
        measured = {
            other: min(samples)  # A late launch or a stolen core can only add time.
            for other in self.lengths
            if len(samples := self._seconds[batch, other]) >= SAMPLES_TO_TRUST
        }
        if length in measured:
            return measured[length]
        if not measured:
            return _typical_cpu_cost(batch, length) if self._on_cpu else 1 + length / 8
        if self._on_cpu and length:
            return _cpu_cost_from(measured, batch, length)
        return max(seconds * min(1, (length + 1) / (other + 1)) for other, seconds in measured.items())
