"""Picks each round's work. Plain Python, with no tensors."""

import math
import time
from array import array
from bisect import insort
from dataclasses import dataclass
from heapq import merge
from operator import attrgetter
from typing import NamedTuple

from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.scheduling.adapter_pool import AdapterPool
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.prefill_budget import PrefillBudget
from draftline.engine.sequence import Sequence
from draftline.kernels.records import PAGE
from draftline.rounds.batch_config import SCORED_TOKENS
from draftline.rounds.spec import RoundSpec

_HORIZON = 64
"""A newcomer starts only if the pool then lasts for so many more tokens of each sequence."""
_LONGEST_PASSED_OVER_NS = 30 * 10**9
_LOOKAHEAD = 128
"""Places in the queue from which a short prompt may overtake a long one."""
_by_rank = attrgetter("rank")


class PrefillChunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        """Whether a token follows from it."""
        return self.end == len(self.sequence.prefill_ids)


@dataclass
class Plan:
    admitted: list[Sequence]
    prefills: list[PrefillChunk]
    """Those that go on come first."""
    decoding: list[Sequence]
    suffix: RoundSpec | None = None
    """The suffix drafter's, if it is to run."""
    passages: list[array | None] | None = None
    """For it, by entry."""

    def __post_init__(self) -> None:
        self.sequences = [chunk.sequence for chunk in self.prefills] + self.decoding


class Scheduler:
    """Serves by priority, then by arrival. When the pool runs out, the last in that order is preempted: it gives
    up its blocks, waits again, and later prefills its prompt and its answer so far."""

    def __init__(
        self,
        cache: KVCacheManager,
        edits: EditPool,
        slots: int,
        token_budget: int,
        break_even: float = math.inf,
        max_adapters: int = 0,
    ) -> None:
        self.cache, self.edits, self.adapters = cache, edits, AdapterPool(max_adapters)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._by_age: dict[Sequence, None] = {}
        self._free_slots = list(reversed(range(slots)))
        self._token_budget, self._break_even = token_budget, break_even
        self._clients_went_last = False

    def add(self, sequence: Sequence) -> None:
        self._by_age[sequence] = None
        insort(self.waiting, sequence, key=_by_rank)

    def schedule(self, can_preempt: bool = True) -> Plan | None:
        """Only a sequence with no round in flight can be preempted. If one must be, and `can_preempt` is false,
        there is no plan: those rounds' results may also end sequences, and make it needless."""
        self.cache.begin_round()
        self._promote_oldest()
        while (ready := self._ready_with_blocks()) is None or self._is_priority_held_up():
            if not can_preempt:
                return None
            self._preempt(max(self.running, key=_by_rank))
        # A client's drafts are a chain of any length, so they get a round of their own.
        clients = [sequence for sequence in ready if sequence.request.client_drafts]
        if clients and not self._clients_went_last:
            plan = Plan([], [], clients)
        else:
            admitted: list[Sequence] = []
            prefills = self._schedule_prefills(admitted, sum(1 + sequence.proposed for sequence in ready))
            plan = Plan(admitted, prefills, [s for s in ready if not s.request.client_drafts] if clients else ready)
            if not plan.sequences:
                plan = Plan(admitted, [], [sequence for sequence in self.running if sequence.can_decode])
        self._clients_went_last = bool(plan.decoding and plan.decoding[0].request.client_drafts)
        self.cache.note_decodes(plan.decoding)
        for sequence in plan.decoding:
            sequence.in_flight += 1
        return plan if plan.sequences else None

    def repeat(self, plan: Plan, wanted: int) -> int:
        """Books a decode round's plan for up to `wanted` rounds in all, and returns how many."""
        more = min(wanted - 1, max(s.max_tokens - len(s.tokens) - s.in_flight for s in plan.decoding))
        if more < 1 or not self.cache.reserve(plan.decoding, more):
            return 1
        for sequence in plan.decoding:
            sequence.in_flight += more
        return 1 + more

    def finish(self, sequence: Sequence) -> None:
        if sequence.is_done:
            return
        sequence.is_done = True
        del self._by_age[sequence]
        if sequence.slot < 0:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)

    def _promote_oldest(self) -> None:
        """So that a stream of urgent requests starves no other, the oldest gets the best priority in the end."""
        if not self.waiting or (oldest := next(iter(self._by_age))).priority == -math.inf:
            return
        if time.monotonic_ns() - oldest.usage.arrival_ns < _LONGEST_PASSED_OVER_NS:
            return
        if any(sequence.priority < oldest.priority for sequence in (self.waiting[0], *self.running)):
            oldest.priority = -math.inf
            self.waiting.sort(key=_by_rank)

    def _ready_with_blocks(self) -> list[Sequence] | None:
        ready = [sequence for sequence in self.running if sequence.can_decode]
        return ready if self.cache.reserve(ready) else None

    def _is_priority_held_up(self) -> bool:
        if not self.waiting:
            return False
        first = self.waiting[0]
        return any(sequence.priority > first.priority for sequence in self.running) and not self._has_room(first)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.rewind()
        insort(self.waiting, sequence, key=_by_rank)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.free(sequence)
        self._free_slots.append(sequence.slot)
        if sequence.request.edits:
            self.edits.release(sequence.request.edits)
        if sequence.adapter:
            self.adapters.release(sequence.adapter)

    def _schedule_prefills(self, admitted: list[Sequence], decode_tokens: int) -> list[PrefillChunk]:
        # A few tokens past a round number would cost the matrix products a whole wave of tiles.
        tokens = self._token_budget - min(decode_tokens, self._token_budget // 2)
        budget, prefills = PrefillBudget(tokens, self._break_even, decode_tokens, self._token_budget), []

        def add_chunk(sequence: Sequence, keep: int = 0) -> None:
            if sequence.slot < 0:
                admitted.append(self._admit(sequence))
            start, is_scored = sequence.num_computed_tokens, sequence.needs_context_logits
            wanted = self.cache.chunk_end(sequence) - start
            wanted = min(wanted, SCORED_TOKENS) if is_scored else wanted
            if count := budget.take(start, wanted, keep, sequence.request.prompt.spans):
                prefills.append(self._next_chunk(sequence, count))
            if is_scored:  # The batch state has room for one chunk's logits.
                budget.left = 0

        begun, half = sorted((s for s in self.running if s.is_prefilling), key=_by_rank), -(-tokens // 2)
        for sequence in self._overtakers(begun, budget):
            if budget.left > half and (sequence.slot >= 0 or self._has_room(sequence)):
                add_chunk(sequence, keep=half)
        served, is_queue_open = {chunk.sequence for chunk in prefills}, True
        for sequence in merge(
            [s for s in begun if s not in served], self.waiting[: len(self._free_slots)], key=_by_rank
        ):
            if not budget.left:
                break
            if sequence.slot >= 0 or (is_queue_open := is_queue_open and self._has_room(sequence)):
                add_chunk(sequence)
        return sorted(prefills, key=attrgetter("is_last"))

    def _overtakers(self, begun: list[Sequence], budget: PrefillBudget) -> list[Sequence]:
        """While the first prompt needs more than this round, those half as long or less go before it, shortest first,
        with up to half of each round. Prompts of like length keep their order, which gives the least mean wait."""
        if not begun:
            return []
        first, left_of = begun[0], self.cache.tokens_to_prefill
        if budget.fits(first.num_computed_tokens, left := left_of(first)):
            return []
        priority = min(sequence.priority for sequence in (first, *self.waiting[:1]))
        others = (s for s in (*begun[1:], *self.waiting[:_LOOKAHEAD]) if s.priority <= priority)
        return sorted((s for s in others if not s.needs_context_logits and 2 * left_of(s) <= left), key=left_of)

    def _next_chunk(self, sequence: Sequence, count: int) -> PrefillChunk:
        chunk = PrefillChunk(sequence, sequence.num_computed_tokens, sequence.num_computed_tokens + count)
        sequence.num_computed_tokens = chunk.end
        sequence.in_flight += chunk.is_last
        self.cache.cache_prefill(sequence, chunk.start)
        return chunk

    def _has_room(self, sequence: Sequence) -> bool:
        edits = sequence.request.edits
        if not self._free_slots or (edits and not self.edits.fits(edits)):
            return False
        if sequence.adapter and not self.adapters.fits(sequence.adapter):
            return False
        spare = self.cache.spare_blocks(sequence)
        return spare >= 0 and (not self.running or _lasts([*self.running, sequence], spare * PAGE))

    def _admit(self, sequence: Sequence) -> Sequence:
        edits = sequence.request.edits
        self.waiting.remove(sequence)
        self.cache.admit(sequence)
        sequence.slot, sequence.edit_set = self._free_slots.pop(), self.edits.acquire(edits) if edits else 0
        if sequence.adapter:
            sequence.adapter_number = self.adapters.acquire(sequence.adapter)
        sequence.usage.first_scheduled_ns = sequence.usage.first_scheduled_ns or time.monotonic_ns()
        self.running.append(sequence)
        return sequence


def _lasts(sequences: list[Sequence], room: int) -> bool:
    """Whether so many more tokens of room reach the horizon, if all grow alike and each gives its own back at
    `max_tokens`."""
    growing = len(sequences)
    if room >= _HORIZON * growing:
        return True
    for left, length in sorted((s.max_tokens - len(s.tokens), s.length) for s in sequences):
        if min(left, _HORIZON) * growing > room:
            return False
        room, growing = room + length, growing - 1
    return True
