"""Decides when a round verifies dynamic trees in place of chains.

A tree's first drafts are the chain, so either kind of round can verify what the other drafted. And a tree round shows
what the chain alone would have given, so the two are compared on the same text.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.scheduling.draft_length import MEMORY, SAMPLES_KEPT, SAMPLES_TO_TRUST
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan
from draftline.rounds.batch_state import BatchConfig
from draftline.rounds.spec import RoundSpec, size_class

_LAUNCHES_PER_PROBE, _LAUNCHES_IN_PROBE = 512, 2
_HOPED_RESCUE = 1.0


class TreePlanner:
    def __init__(self, config: BatchConfig, planner: RoundPlanner, cache: KVCacheManager) -> None:
        self._config, self._planner, self._policy, self._cache = config, planner, planner.policy, cache
        self._nodes = config.tree_sizes
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES_KEPT))
        self._rescue = dict.fromkeys(self._nodes.values(), _HOPED_RESCUE)
        """By a tree's size: the tokens that its branches add in a round whose chain fails."""
        self._refusals = 0
        self.latest = 0
        """The drafts of each tree in the latest round, or 0."""

    def revise(self, plan: Plan, spec: RoundSpec) -> RoundSpec:
        """Once all the plan's rounds are booked."""
        config, batch, self.latest = self._config, size_class(len(plan.sequences)), 0
        if batch not in self._nodes or plan.prefills or plan.suffix or not spec.proposals:
            return spec
        # The host prepares a guide's masks for a chain.
        if any(sequence.guide or not sequence.is_adaptive for sequence in plan.decoding) or not self.pays(batch):
            return spec
        if not self._cache.widen(plan.decoding, config.tree_reach):
            return spec
        self._cache.end_widening(plan.decoding, config.tree_reach)  # They keep the blocks, and grow no faster for it.
        self.latest = self._nodes[batch]
        return spec._replace(drafts=self.latest, proposals=config.tree_depth, tree=True)

    def pays(self, batch: int) -> bool:
        """Chains are timed first. Then trees are tried, and again now and then if they lose."""
        policy, depth, seconds = self._policy, self._config.tree_depth, self._seconds[batch]
        if (rival := policy.settled_speed(batch)) is None:
            return False
        if len(seconds) < SAMPLES_TO_TRUST:
            return True
        chain = policy.expected_tokens(depth)
        failure = 1 - (chain - policy.expected_tokens(depth - 1))
        if chain + failure * self._rescue[self._nodes[batch]] > rival * min(seconds):
            return True
        self._refusals += 1
        return self._refusals % _LAUNCHES_PER_PROBE >= _LAUNCHES_PER_PROBE - _LAUNCHES_IN_PROBE

    def record_cost(self, batch: int, seconds: float) -> None:
        self._seconds[batch].append(seconds)

    def record_outcome(self, spec: RoundSpec, report: list[int]) -> int:
        """Takes a sequence's row of a tree round's report, and returns how many drafts passed along the chain."""
        depth = self._config.tree_depth
        count, drafted, on_chain = report[0], report[1], report[3 + depth]
        if drafted == spec.drafts and on_chain < depth:  # Fewer were drafted for a chain, or a smaller tree.
            self._rescue[spec.drafts] += (1 - MEMORY) * (count - 1 - on_chain - self._rescue[spec.drafts])
        return on_chain

    def warm_up_specs(self) -> Iterator[RoundSpec]:
        for batch, nodes in self._nodes.items():
            spec = RoundSpec(self._config.padded_batch(batch), 0, nodes, self._config.tree_depth, tree=True)
            yield from self._planner.kinds_of(spec)
