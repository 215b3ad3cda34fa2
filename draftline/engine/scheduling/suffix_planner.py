"""Decides which sequences get suffix drafts, and when a round is widened for them.

A round whose matches promise too little is left as it is, and costs the device nothing more.
"""

from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.scheduling.draft_length import tokens_at
from draftline.engine.scheduling.round_planner import RoundPlanner
from draftline.engine.scheduling.scheduler import Plan
from draftline.engine.scheduling.shape_planner import ShapePlanner
from draftline.engine.scheduling.suffix_match import SuffixMatch
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_config import WIDE_BATCH_SIZE, BatchConfig
from draftline.rounds.spec import RoundSpec, size_class

_PLANS_PER_SEARCH, _SEQUENCES_PER_SEARCH, _TOKENS_SEARCHED_PER_PLAN = 4, 32, 512
"""They hold the host's time for searches in vain to a few microseconds a round."""
_WIDE_PROPOSALS = 3
"""The drafter's own, in a wide round. They count only once a match has ended."""
_MARGIN = 1.1
"""For the suffix drafter's own kernels, and for launching rounds one at a time."""

Offers = dict[Sequence, int]
"""The most drafts that each takes from its match."""


class SuffixPlanner:
    def __init__(
        self, config: BatchConfig, planner: RoundPlanner, cache: KVCacheManager, shapes: ShapePlanner | None
    ) -> None:
        self._config, self._planner, self._cache, self._shapes = config, planner, cache, shapes
        self._own_tokens = planner.policy.tokens_by_length
        """The drafter's, as of the last round without suffix drafts. The policy's figures count those too."""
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
        matches = {sequence: match for sequence in copying if (match := _match_of(sequence)).is_trusted}
        size = self._padded_batch(len(plan.sequences))
        count = self._count(size)
        if not any(match.offered for match in matches.values()):
            self._own_tokens = self._planner.policy.tokens_by_length
        offers = {sequence: _most_drafts(sequence, count) for sequence in matches}
        if pays := bool(matches) and self._would_pay(plan, spec, offers):
            spec = self._widened(plan, spec, {s: match.offered for s, match in matches.items() if match.holds})
        for sequence in copying:
            _match_of(sequence).offered = offers.get(sequence, 0) * pays
        if pays:
            plan.passages = [matches[s].passage() if s in matches else None for s in plan.sequences]
            plan.suffix = RoundSpec(size if self._planner.pads else len(plan.sequences), proposals=count)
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
            if sequence.draft_limit and not (match := _match_of(sequence)).holds:
                match.search(sequence.tokens)
                searched += match.text_length + len(sequence.request.prediction)
                if match.holds and not sequence.is_copying:
                    sequence.is_copying, match.offered = True, 0
                    begun.append(sequence)
                if not (left := left - (not match.holds)):
                    break
        self._plans_to_search = max(_PLANS_PER_SEARCH, searched // _TOKENS_SEARCHED_PER_PLAN)
        return begun

    def _would_pay(self, plan: Plan, spec: RoundSpec, offers: Offers) -> bool:
        """In the next round, which verifies them. It could otherwise have had trees."""
        length = spec.proposals or 0
        speeds = [self._tokens(plan, offers, length, length, 1), *self._wide_speeds(plan, length, offers, 1).values()]
        advantage = self._shapes.advantage(plan) if self._shapes else 1
        return max(speeds) >= _MARGIN * advantage * tokens_at(self._own_tokens, length) * len(plan.decoding)

    def _widened(self, plan: Plan, spec: RoundSpec, offers: Offers) -> RoundSpec:
        """`offers` are those of the round before."""
        length = spec.proposals or 0
        if plan.prefills or not (speeds := self._wide_speeds(plan, length, offers, 0)):
            return spec
        width = max(speeds, key=speeds.__getitem__)
        if speeds[width] < _MARGIN * self._tokens(plan, offers, length, length, 0):
            return spec
        if not self._cache.widen(plan.decoding, width - self._config.max_drafts):
            return spec
        spec = spec._replace(drafts=width, proposals=min(length, self._proposals) or None)
        return self._padded(spec) if self._planner.pads else spec

    def _wide_speeds(self, plan: Plan, length: int, offers: Offers, ahead: int) -> dict[int, float]:
        """By width: the tokens in the time of an ordinary round."""
        batch, proposals = size_class(len(plan.sequences)), min(length, self._proposals)
        if not (widths := self._widths(batch)) or max(offers.values(), default=0) <= self._config.max_drafts:
            return {}
        if any(not s.is_adaptive and s.draft_limit > self._proposals for s in plan.decoding):
            return {}
        cost_ratio = self._planner.policy.cost_ratio
        return {w: self._tokens(plan, offers, w, proposals, ahead) / cost_ratio(batch, w, length) for w in widths}

    def _tokens(self, plan: Plan, offers: Offers, drafts: int, proposals: int, ahead: int) -> float:
        """Of the round so many `ahead` of the plan's, if it verifies `drafts` and the drafter has made `proposals`."""
        own = tokens_at(self._own_tokens, proposals)
        total = own * (len(plan.decoding) - len(offers))
        for s, offered in offers.items():
            useful, unseen = min(drafts, offered, s.max_tokens - len(s.tokens) - 1), own * (s.in_flight - 1 + ahead)
            total += _match_of(s).promise(useful, unseen, own)
        return total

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


def _most_drafts(sequence: Sequence, count: int) -> int:
    return count if sequence.is_adaptive else min(count, sequence.draft_limit)
