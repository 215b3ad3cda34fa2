"""Picks each round's work. Plain Python, with no tensors."""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.sequence import Sequence
from draftline.kernels.records import PAGE
from draftline.rounds.batch_state import SCORED_ROWS

_RUNNING_PER_WAITING = 4


class PrefillChunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


@dataclass
class Plan:
    admitted: list[Sequence]
    prefills: list[PrefillChunk]
    """Unfinished prompts first."""
    decoding: list[Sequence]

    def __post_init__(self) -> None:
        self.sequences = [chunk.sequence for chunk in self.prefills] + self.decoding


class Scheduler:
    """First come, first served. A sequence starts only once every block it could need is reserved,
    so a full pool makes requests wait and never evicts a running one."""

    def __init__(self, blocks: BlockPool, edits: EditPool, slots: int, token_budget: int, overrun: int) -> None:
        self.blocks, self.edits = blocks, edits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._free_slots = list(reversed(range(slots)))
        self._token_budget, self._overrun = token_budget, overrun
        self._clients_went_last = False

    def next_plan(self, is_patient: bool = False) -> Plan | None:
        """If `is_patient`, a few newcomers do not start a prompt round that many running sequences would wait for."""
        ready = [sequence for sequence in self.running if sequence.can_decode]
        # A client's drafts are a chain of any length, so they get a round of their own.
        clients = [sequence for sequence in ready if sequence.request.client_drafts]
        if clients and not self._clients_went_last:
            plan = Plan([], [], clients)
        else:
            admitted: list[Sequence] = []
            can_wait = is_patient and len(self.waiting) * _RUNNING_PER_WAITING < len(ready)
            prefills = self._schedule_prefills(admitted, sum(1 + sequence.proposed for sequence in ready), can_wait)
            plan = Plan(admitted, prefills, [s for s in ready if not s.request.client_drafts] if clients else ready)
            if not plan.sequences:
                plan = Plan(admitted, [], [sequence for sequence in self.running if sequence.can_decode])
        self._clients_went_last = bool(plan.decoding and plan.decoding[0].request.client_drafts)
        for sequence in plan.decoding:
            sequence.in_flight += 1
        return plan if plan.sequences else None

    def finish(self, sequence: Sequence) -> None:
        """Safe with rounds in flight: whatever reuses the slot or the blocks is queued behind them."""
        if sequence.is_done:
            return
        sequence.is_done = True
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        if sequence.tokens:  # The last token was chosen, but perhaps never read.
            answer = np.array(sequence.tokens[:-1], dtype=np.int32)
            keys = sequence.block_hashes(np.append(sequence.request.prompt.ids, answer))
            self.blocks.publish(sequence.blocks, keys, sequence.drafted_blocks)
        self.running.remove(sequence)
        self.blocks.release(sequence.blocks)
        self._free_slots.append(sequence.slot)
        if sequence.request.edits:
            self.edits.release(sequence.request.edits)

    def _schedule_prefills(self, admitted: list[Sequence], decode_tokens: int, can_wait: bool) -> list[PrefillChunk]:
        unread = deque(sequence for sequence in self.running if sequence.num_computed_tokens < sequence.prefill_length)
        if can_wait and not unread:
            return []
        prefills: list[PrefillChunk] = []
        # A few rows past a round number would cost the matrix products a whole wave of tiles.
        budget = self._token_budget - min(decode_tokens, self._token_budget // 2)
        while budget and (unread or (self.waiting and self._admit(self.waiting[0]))):
            if not unread:
                admitted.append(self.waiting.popleft())
            sequence = unread.popleft() if unread else admitted[-1]
            is_scored = sequence.request.returns.context_logits
            rows = min(
                sequence.prefill_length - sequence.num_computed_tokens, budget, SCORED_ROWS if is_scored else budget
            )
            if rows:
                prefills.append(self._next_chunk(sequence, rows))
            budget = 0 if is_scored else budget - rows  # The batch state has room for one chunk's logits.
        return sorted(prefills, key=lambda chunk: chunk.end == chunk.sequence.prompt_length)

    def _next_chunk(self, sequence: Sequence, rows: int) -> PrefillChunk:
        chunk = PrefillChunk(sequence, sequence.num_computed_tokens, sequence.num_computed_tokens + rows)
        sequence.num_computed_tokens = chunk.end
        sequence.in_flight += chunk.end == sequence.prompt_length
        # Even this round may share them: each layer caches all its rows before any attends.
        self.blocks.publish(sequence.blocks, sequence.block_hashes(sequence.request.prompt.ids[: chunk.end]))
        return chunk

    def _admit(self, sequence: Sequence) -> bool:
        request = sequence.request
        if not self._free_slots or (request.edits and not self.edits.fits(request.edits)):
            return False
        count = -(-(sequence.prompt_length + sequence.max_tokens + self._overrun) // PAGE)
        # The last row is always computed, for its logits.
        keys = [] if request.returns.context_logits else sequence.block_hashes(request.prompt.ids[:-1])
        reserved = self.blocks.reserve(count, keys)
        if reserved is None:
            return False
        sequence.blocks, reused = reserved
        sequence.draft_pages = [
            page for page, block in enumerate(sequence.blocks) if block not in self.blocks.undrafted
        ]
        sequence.skipped = (count - len(sequence.draft_pages)) * PAGE
        sequence.slot, sequence.num_computed_tokens = self._free_slots.pop(), reused * PAGE
        sequence.edit_set = self.edits.acquire(request.edits) if request.edits else 0
        usage = sequence.usage
        usage.reused_blocks, usage.new_blocks, usage.first_scheduled_ns = reused, count - reused, time.monotonic_ns()
        self.running.append(sequence)
        return True
