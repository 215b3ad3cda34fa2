"""Decides which sequences get suffix drafts, and when a round is widened for them.

A round in which no sequence repeats anything is left as it is, and costs the device nothing more.
"""

from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan
from draftline.engine.scheduling.suffix_match import SuffixMatch
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import WIDE_BATCH_SIZE, BatchConfig
from draftline.rounds.spec import RoundSpec, size_class

_PLANS_PER_SEARCH, _SEQUENCES_PER_SEARCH, _TOKENS_SEARCHED_PER_PLAN = 4, 32, 512
"""They hold the host's time for searches in vain to a few microseconds a round."""
_WIDE_PROPOSALS = 3
"""The drafter's own, in a wide round. They count only once a match has ended."""
_MARGIN = 1.1


class SuffixPlanner:
    def __init__(self, config: BatchConfig, planner: RoundPlanner, cache: KVCacheManager) -> None:
        self._config, self._planner, self._cache = config, planner, cache
        self._proposals = min(_WIDE_PROPOSALS, config.max_drafts)
        self._plans_to_search = self._searches = 0

    def revise(self, plan: Plan, spec: RoundSpec) -> RoundSpec:
        """Also sets the plan's `passages` and `suffix`."""
        copying = [sequence for sequence in plan.decoding if sequence.is_copying]
        for sequence in copying:
            (match := _match_of(sequence)).follow(sequence.tokens)
            sequence.is_copying = match.is_alive
        self._plans_to_search -= 1
        if self._plans_to_search <= 0 and plan.decoding:
            copying += self._search(plan.decoding)
        if not copying:
            return spec
        matches = {sequence: _match_of(sequence) for sequence in copying if sequence.is_copying}
        spec, size = self._widened(plan, spec, matches), self._padded_batch(len(plan.sequences))
        count = self._count(size) if spec.proposals or self._widths(size) else 0
        for match in matches.values():
            match.offered = count
        if matches and count:
            plan.passages = [matches[s].passage() if s in matches else None for s in plan.sequences]
            size = size if self._planner.pads else len(plan.sequences)
            plan.suffix = RoundSpec(size, proposals=count)
        return spec

    def wide_specs(self) -> list[RoundSpec]:
        """To warm up."""
        specs = (RoundSpec(size, drafts=self._config.suffix_drafts) for size in self._sizes() if self._widths(size))
        return list(dict.fromkeys(map(self._padded, specs)))

    def drafting_specs(self) -> list[RoundSpec]:
        return [RoundSpec(size, proposals=self._count(size)) for size in self._sizes()]

    def _sizes(self) -> list[int]:
        return sorted({self._padded_batch(count + 1) for count in range(self._config.max_batch_size)}, reverse=True)

    def _search(self, decoding: list[Sequence]) -> list[Sequence]:
        """Takes the sequences in turn, and goes on at once after a find. Returns those that begin to copy."""
        begun: list[Sequence] = []
        searched, left = 0, -(-len(decoding) // _SEQUENCES_PER_SEARCH)
        for _ in decoding:
            self._searches += 1
            sequence = decoding[self._searches % len(decoding)]
            if sequence.is_adaptive and not (match := _match_of(sequence)).holds:
                match.search(sequence.tokens)
                searched += match.text_length + len(sequence.request.prediction)
                if match.holds and not sequence.is_copying:
                    sequence.is_copying, match.offered = True, 0
                    begun.append(sequence)
                if not (left := left - (not match.holds)):
                    break
        self._plans_to_search = max(_PLANS_PER_SEARCH, searched // _TOKENS_SEARCHED_PER_PLAN)
        return begun

    def _widened(self, plan: Plan, spec: RoundSpec, matches: dict[Sequence, SuffixMatch]) -> RoundSpec:
        policy, batch = self._planner.policy, size_class(len(plan.decoding))
        widths = () if plan.prefills else self._widths(batch)
        if not (widths and any(match.holds for match in matches.values())):
            return spec
        if any(not s.is_adaptive and s.draft_limit > self._proposals for s in plan.decoding):
            return spec

        def tokens(drafts: int, proposals: int) -> float:
            plain = policy.expected_tokens(proposals)
            return plain * (len(plan.decoding) - len(matches)) + sum(
                max(plain, 1 + match.promise(min(drafts, match.offered, s.max_tokens - len(s.tokens) - 1)))
                for s, match in matches.items()
            )

        length = spec.proposals or 0
        proposals = min(length, self._proposals)
        speeds = {width: tokens(width, proposals) / policy.cost_ratio(batch, width, length) for width in widths}
        width = max(speeds, key=speeds.__getitem__)
        if speeds[width] < _MARGIN * tokens(length, length):
            return spec
        if not self._cache.widen(plan.decoding, width - self._config.max_drafts):
            return spec
        spec = spec._replace(drafts=width, proposals=proposals or None)
        return self._padded(spec) if self._planner.pads else spec

    def _widths(self, batch: int) -> list[int]:
        """In drafts. Graphs have one."""
        config, most = self._config, self._config.suffix_drafts
        widths = (most,) if self._planner.pads else (most // 2, most)
        return [width for width in widths if width > config.max_drafts] if batch <= WIDE_BATCH_SIZE else []

    def _count(self, batch: int) -> int:
        return max(self._widths(batch), default=min(self._config.suffix_drafts, self._config.max_drafts))

    def _padded(self, spec: RoundSpec) -> RoundSpec:
        size = self._padded_batch(spec.batch_size)
        return spec._replace(batch_size=size, proposals=self._proposals, controlled=True, sampled=True)

    def _padded_batch(self, count: int) -> int:
        """Every graph lengthens the start, so these have few classes, and one kind."""
        return min(1 << (count - 1).bit_length(), self._config.max_batch_size)


def _match_of(sequence: Sequence) -> SuffixMatch:
    sequence.match = sequence.match or SuffixMatch(sequence.request)
    return sequence.match
