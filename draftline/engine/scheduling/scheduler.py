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


class Reading(NamedTuple):
    sequence: Sequence
    start: int
    end: int


@dataclass
class Plan:
    admitted: list[Sequence]
    readings: list[Reading]
    """Unfinished prompts first."""
    generating: list[Sequence]

    def __post_init__(self) -> None:
        self.sequences = [reading.sequence for reading in self.readings] + self.generating


class Scheduler:
    """First come, first served. A sequence starts only once every block it could need is reserved,
    so a full pool makes requests wait and never evicts a running one."""

    def __init__(self, blocks: BlockPool, edits: EditPool, slots: int, rows_per_round: int, overrun: int) -> None:
        self.blocks, self.edits = blocks, edits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._free_slots = list(reversed(range(slots)))
        self._rows_per_round, self._overrun = rows_per_round, overrun
        self._clients_went_last = False

    def next_plan(self, is_patient: bool = False) -> Plan | None:
        """If `is_patient`, a few newcomers do not start a prompt round that many running sequences would wait for."""
        ready = [sequence for sequence in self.running if sequence.can_generate]
        # A client's drafts are a chain of any length, so they get a round of their own.
        clients = [sequence for sequence in ready if sequence.request.client_drafts]
        if clients and not self._clients_went_last:
            plan = Plan([], [], clients)
        else:
            admitted: list[Sequence] = []
            can_wait = is_patient and len(self.waiting) * _RUNNING_PER_WAITING < len(ready)
            readings = self._read_prompts(admitted, sum(1 + sequence.proposed for sequence in ready), can_wait)
            plan = Plan(admitted, readings, [s for s in ready if not s.request.client_drafts] if clients else ready)
            if not plan.sequences:
                plan = Plan(admitted, [], [sequence for sequence in self.running if sequence.can_generate])
        self._clients_went_last = bool(plan.generating and plan.generating[0].request.client_drafts)
        for sequence in plan.generating:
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
            keys = sequence.block_keys(np.append(sequence.request.prompt.ids, answer))
            self.blocks.publish(sequence.blocks, keys, sequence.drafted_blocks)
        self.running.remove(sequence)
        self.blocks.release(sequence.blocks)
        self._free_slots.append(sequence.slot)
        if sequence.request.edits:
            self.edits.release(sequence.request.edits)

    def _read_prompts(self, admitted: list[Sequence], generating_rows: int, can_wait: bool) -> list[Reading]:
        unread = deque(sequence for sequence in self.running if sequence.read < sequence.read_target)
        if can_wait and not unread:
            return []
        readings: list[Reading] = []
        # A few rows past a round number would cost the matrix products a whole wave of tiles.
        budget = self._rows_per_round - min(generating_rows, self._rows_per_round // 2)
        while budget and (unread or (self.waiting and self._admit(self.waiting[0]))):
            if not unread:
                admitted.append(self.waiting.popleft())
            sequence = unread.popleft() if unread else admitted[-1]
            is_scored = sequence.request.returns.context_logits
            rows = min(sequence.read_target - sequence.read, budget, SCORED_ROWS if is_scored else budget)
            if rows:
                readings.append(self._read(sequence, rows))
            budget = 0 if is_scored else budget - rows  # The board has room for one chunk's logits.
        return sorted(readings, key=lambda reading: reading.end == reading.sequence.prompt_length)

    def _read(self, sequence: Sequence, rows: int) -> Reading:
        reading = Reading(sequence, sequence.read, sequence.read + rows)
        sequence.read = reading.end
        sequence.in_flight += reading.end == sequence.prompt_length
        # Even this round may share them: each layer caches all its rows before any attends.
        self.blocks.publish(sequence.blocks, sequence.block_keys(sequence.request.prompt.ids[: reading.end]))
        return reading

    def _admit(self, sequence: Sequence) -> bool:
        request = sequence.request
        if not self._free_slots or (request.edits and not self.edits.fits(request.edits)):
            return False
        count = -(-(sequence.prompt_length + sequence.max_tokens + self._overrun) // PAGE)
        # The last row is always computed, for its logits.
        keys = [] if request.returns.context_logits else sequence.block_keys(request.prompt.ids[:-1])
        reserved = self.blocks.reserve(count, keys)
        if reserved is None:
            return False
        sequence.blocks, reused = reserved
        sequence.draft_pages = [
            page for page, block in enumerate(sequence.blocks) if block not in self.blocks.undrafted
        ]
        sequence.skipped = (count - len(sequence.draft_pages)) * PAGE
        sequence.slot, sequence.read = self._free_slots.pop(), reused * PAGE
        sequence.edit_set = self.edits.acquire(request.edits) if request.edits else 0
        usage = sequence.usage
        usage.reused_blocks, usage.new_blocks, usage.first_scheduled_ns = reused, count - reused, time.monotonic_ns()
        self.running.append(sequence)
        return True
