"""Computes guides' masks for every draft position while the target runs.

The masks go straight to where the device reads them. A sequence whose masks come late sits the round out, which
costs the others nothing.
"""

from collections.abc import Sequence as Values
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any

import llguidance
import torch

from draftline.engine.sampling.guides import GuideState
from draftline.engine.sequence import Sequence
from draftline.kernels.controls import Masks, stamp
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec

_THREADS = 4
_GUIDE_NUMBERS = 2**31


class GuideMasks:
    def __init__(self, state: BatchState, vocab_size: int) -> None:
        """`vocab_size` is the guides', which may be above the model's."""
        config = self._config = state.config
        self._on_cpu = state.device.type == "cpu"
        size = config.max_batch_size, config.widest + 2, -(-vocab_size // 32)
        bits = torch.zeros(size, dtype=torch.int32, pin_memory=not self._on_cpu)
        stamps = torch.zeros(config.max_batch_size, dtype=torch.int64, pin_memory=not self._on_cpu)
        self.shared, self._stamps = Masks(bits, stamps, state.guide_patience), stamps.numpy()
        self._address, self._bytes = bits.data_ptr(), bits.numpy().data.cast("B")
        self._per_slot, self._mask_bytes = size[1], 4 * size[2]
        # A slot keeps to one thread, so that its masks are written in order.
        self._threads = [ThreadPoolExecutor(1, "draftline-guides") for _ in range(_THREADS)]
        self._latest: dict[int, Future[None]] = {}
        self._occupants: dict[int, int] = {}
        self._executor: Any = None
        self._numbers = count(1)

    def admit(self, sequence: Sequence) -> int:
        """Returns the number on its stamps."""
        if not (guide := sequence.guide):
            return 0
        guide.number, guide.device_length = next(self._numbers) % _GUIDE_NUMBERS, sequence.length
        self._occupants[sequence.slot] = guide.number
        if drafts := sequence.request.client_drafts:
            if latest := self._latest.get(sequence.slot):
                latest.result()
            self._prepare(sequence, drafts.ids, range(-1, len(drafts.ids) - 1), is_alone=True)
        else:
            end = (sequence.slot + 1) * self._per_slot * self._mask_bytes
            mask = guide.next_mask()[: self._mask_bytes]  # It may have a spare word.
            self._bytes[end - self._mask_bytes : end] = mask
        return guide.number

    def follow(self, sequence: Sequence, spec: RoundSpec, report: list[int], is_alone: bool) -> None:
        """Takes the sequence's row of a round's report, once its guide has the new tokens."""
        assert sequence.guide
        if self._occupants[sequence.slot] != sequence.guide.number:  # It has ended, and the stamp is another's.
            return
        sequence.guide.device_length += report[0]
        parents = self._config.parents(spec._replace(drafts=self._config.widest))  # Places without a draft hold -1.
        self._prepare(sequence, report[3 + self._config.widest :], parents, is_alone)

    def _prepare(self, sequence: Sequence, drafts: Values[int], parents: Values[int], is_alone: bool) -> None:
        """With no other sequence to serve, or on a CPU, whose target needs the cores, the loop does the work itself.
        An ended sequence gets only the stamp, so that no round in flight waits for it."""
        slot, guide = sequence.slot, sequence.guide
        assert guide
        matchers = {} if sequence.is_done else _after_each_draft(guide.matcher, drafts, parents)
        work = guide, slot, matchers, stamp(guide.number, guide.device_length)
        if (is_alone or self._on_cpu) and (slot not in self._latest or self._latest[slot].done()):
            self._write(*work, None)
        else:
            self._executor = self._executor or llguidance.LLExecutor(_THREADS)
            self._latest[slot] = self._threads[slot % _THREADS].submit(self._write, *work, self._executor)

    def _write(self, guide: GuideState, slot: int, matchers: dict[int, Any], ready: int, executor: Any) -> None:
        """An executor computes all the masks in one call, and so takes the GIL from the loop only once."""
        address, size = self._address + slot * self._per_slot * self._mask_bytes, self._mask_bytes
        try:
            if executor and matchers:
                places = [(matcher, node) for node, matcher in matchers.items()]
                executor.unsafe_compute_mask_ptr(places, address, size, self._per_slot)
            else:
                for node, matcher in matchers.items():
                    matcher.unsafe_compute_mask_ptr(address + node * size, size)
            if matchers and matchers[0].is_error():
                guide.failure = matchers[0].get_error()
        except Exception as error:  # Nothing else would see it on this thread, and the sequence would wait for ever.
            guide.failure = repr(error)
        self._stamps[slot] = ready


def _after_each_draft(matcher: Any, drafts: Values[int], parents: Values[int]) -> dict[int, Any]:
    """By node. No mask is needed after a draft that is not allowed."""
    matchers = {0: matcher.deep_copy()}
    for node, (token, parent) in enumerate(zip(drafts, parents, strict=False), start=1):
        if token >= 0 and parent + 1 in matchers:
            copy = matchers[parent + 1].deep_copy()
            if copy.try_consume_tokens([token]):
                matchers[node] = copy
    return matchers
