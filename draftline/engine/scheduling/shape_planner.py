"""Decides when a decode round's drafts follow the head's confidence, and are not chains of one length.

A small batch can verify a dynamic tree for each sequence. A large one can share a budget of tokens among its chains.
Either kind of round can verify what an ordinary one drafted, and the reverse.
"""

import math
from collections import deque
from collections.abc import Iterator

from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.scheduling.draft_length import MEMORY, SAMPLES_KEPT, SAMPLES_TO_TRUST, DraftLengthPolicy
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.spec import RoundSpec, size_class

_LAUNCHES_PER_PROBE, _LAUNCHES_IN_PROBE = 256, 2
_HOPED_RESCUE, _HOPED_GAIN = 0.3, 1.1
"""The former is multiplied by the root of a tree's size. Both are on the high side, so that a shape gets its chance."""
_GAIN_MEMORY = 0.9995
"""Longer than the chains', since a gain of a few percent must stand out."""

Outcomes = list[tuple[int, int]]


class _Trees:
    """A tree's first drafts are the chain, so its rounds also show what chains give on the same text."""

    def __init__(self, spec: RoundSpec, chains: DraftLengthPolicy, config: BatchConfig) -> None:
        self._depth, self._chains, self._column = spec.proposals or 0, chains, 3 + config.tree_depth
        self._rescue = _HOPED_RESCUE * spec.drafts**0.5
        """The tokens that the branches add in a round whose chain fails."""

    def expected_tokens(self) -> float:
        chain = self._chains.expected_tokens(self._depth)
        return chain + self._rescue * (1 - chain + self._chains.expected_tokens(self._depth - 1))

    def learn(self, report: list[list[int]]) -> None:
        for row in report:
            if (on_chain := row[self._column]) < self._depth:
                self._rescue += (1 - MEMORY) * (row[0] - 1 - on_chain - self._rescue)

    def chain_outcomes(self, report: list[list[int]]) -> Outcomes:
        return [(row[1], row[self._column]) for row in report]


class _Budget:
    """It verifies the likeliest drafts, so its rounds would flatter the chains."""

    def __init__(self, spec: RoundSpec, chains: DraftLengthPolicy) -> None:
        self._mean, self._chains = spec.budget // spec.batch_size - 1, chains
        self._gain = _HOPED_GAIN
        """Over chains with as many tokens."""
        self._basis = self._entries_left = 0.0

    def expected_tokens(self) -> float:
        return self._gain * self._chains.expected_tokens(self._mean)

    def learn(self, report: list[list[int]]) -> None:
        """Only soon after chains were seen, or the gain would take on the error in their figure."""
        if (basis := self._chains.expected_tokens(self._mean)) != self._basis:
            self._basis, self._entries_left = basis, 1 / (1 - MEMORY)
        if self._entries_left > 0:
            self._entries_left -= len(report)
            gain = sum(row[0] for row in report) / len(report) / basis
            self._gain += (1 - _GAIN_MEMORY ** len(report)) * (gain - self._gain)

    def chain_outcomes(self, report: list[list[int]]) -> Outcomes:
        return []


class _Shape:
    def __init__(self, spec: RoundSpec, chains: DraftLengthPolicy, config: BatchConfig) -> None:
        self.spec, self.model = spec, _Trees(spec, chains, config) if spec.tree else _Budget(spec, chains)
        self.seconds: deque[float] = deque(maxlen=SAMPLES_KEPT)

    def speed(self) -> float:
        """Tokens per second. Until it is timed it beats any other."""
        return self.model.expected_tokens() / min(self.seconds) if len(self.seconds) >= SAMPLES_TO_TRUST else math.inf


def _suits(shaped: RoundSpec, plan: Plan) -> bool:
    """The host prepares a guide's masks for a chain."""
    return all(sequence.is_adaptive and not (shaped.tree and sequence.guide) for sequence in plan.decoding)


class ShapePlanner:
    def __init__(self, config: BatchConfig, planner: RoundPlanner, cache: KVCacheManager) -> None:
        self._config, self._planner, self._cache = config, planner, cache
        self._shapes: dict[int, list[_Shape]] = {}
        for spec in config.shaped_rounds:
            self._shapes.setdefault(size_class(spec.batch_size), []).append(_Shape(spec, planner.policy, config))
        self._launches = 0
        self.latest = 0
        """The most drafts of a sequence in the latest round, or 0 if that was an ordinary one."""

    def revise(self, plan: Plan, spec: RoundSpec) -> RoundSpec:
        """Once all the plan's rounds are booked."""
        batch, self.latest = size_class(len(plan.sequences)), 0
        if batch not in self._shapes or plan.prefills or plan.suffix or not spec.proposals:
            return spec
        if not ((shaped := self.choose(batch)) and _suits(shaped, plan)):
            return spec
        if shaped.tree:  # Its sequences need more blocks, but grow no faster than a chain lets them.
            if not self._cache.widen(plan.decoding, self._config.tree_reach):
                return spec
            self._cache.end_widening(plan.decoding, self._config.tree_reach)
        self.latest, budget = shaped.drafts, shaped.budget // shaped.batch_size * spec.batch_size
        return spec._replace(drafts=shaped.drafts, proposals=shaped.proposals, tree=shaped.tree, budget=budget)

    def choose(self, batch: int) -> RoundSpec | None:
        """None is an ordinary round. Those are timed first. Costs and text drift, so each shape has its turns."""
        shapes, rival = self._shapes[batch], self._planner.policy.settled_speed(batch)
        if rival is None:
            return None
        self._launches += 1
        probes, since_probe = divmod(self._launches, _LAUNCHES_PER_PROBE)
        if probes and since_probe < _LAUNCHES_IN_PROBE:
            return shapes[probes % len(shapes)].spec
        best = max(shapes, key=_Shape.speed)
        return best.spec if best.speed() > rival else None

    def advantage(self, plan: Plan) -> float:
        """How many times the tokens per second of an ordinary round the best timed shape would give."""
        batch = size_class(len(plan.sequences))
        if batch not in self._shapes or plan.prefills or not (rival := self._planner.policy.settled_speed(batch)):
            return 1
        speeds = (shape.speed() for shape in self._shapes[batch] if _suits(shape.spec, plan))
        return max([rival, *filter(math.isfinite, speeds)]) / rival

    def record_cost(self, spec: RoundSpec, seconds: float) -> None:
        self._shape_of(spec).seconds.append(seconds)

    def learn(self, plan: Plan, spec: RoundSpec, report: list[list[int]], drafted_by: RoundSpec | None) -> Outcomes:
        """From such a round. Returns what it tells of chains. Drafts from another kind of round say nothing of this
        shape, and are half of those in a probe."""
        rows = [row for s, row in zip(plan.decoding, report, strict=True) if row[1] >= 0 and not s.is_done]
        model = self._shape_of(spec).model
        if rows and drafted_by and (drafted_by.tree, drafted_by.proposals) == (spec.tree, spec.proposals):
            model.learn(rows)
        return model.chain_outcomes(rows)

    def warm_up_specs(self) -> Iterator[RoundSpec]:
        for spec in reversed(self._config.shaped_rounds):
            yield from self._planner.kinds_of(spec)

    def _shape_of(self, spec: RoundSpec) -> _Shape:
        shapes = self._shapes[size_class(spec.batch_size)]
        return next(each for each in shapes if (each.spec.drafts, each.spec.proposals) == (spec.drafts, spec.proposals))
