"""Computes guides' masks for every draft position while the target runs.

Threads of their own read each round's report as soon as it arrives, and write the next round's masks where the
device reads them. A mask that comes late costs its sequence some drafts or a round, and costs the others nothing.
"""

from collections import defaultdict
from collections.abc import Sequence as Values
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from draftline.engine.runner.output_download import OutputDownload
from draftline.engine.sampling.guides import GuideState, mask_of
from draftline.engine.scheduling.scheduler import Plan
from draftline.engine.sequence import Sequence
from draftline.kernels.controls import ALL_MASKS, Masks, stamp
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec

_THREADS = 4
_GUIDE_NUMBERS = 2**23


@dataclass
class _Follower:
    """One stay of a guided sequence in a slot."""

    slot: int
    number: int
    guide: GuideState
    matcher: Any
    length: int
    last_length: int
    """Where `max_tokens` ends the answer."""
    end_ids: frozenset[int]
    has_ended: bool = False


class GuideMasks:
    def __init__(self, state: BatchState) -> None:
        config = self._config = state.config
        self._is_inline = state.device.type == "cpu"  # There the target needs the cores.
        size = config.max_batch_size, config.max_drafts + 2, -(-config.vocab_size // 32)
        bits = torch.zeros(size, dtype=torch.int32, pin_memory=not self._is_inline)
        stamps = torch.zeros(config.max_batch_size, dtype=torch.int64, pin_memory=not self._is_inline)
        self.shared, self._bits, self._stamps = Masks(bits, stamps, state.guide_patience), bits.numpy(), stamps.numpy()
        # A slot keeps to one thread, so that its masks are written in order.
        self._threads = [ThreadPoolExecutor(1, "draftline-guides") for _ in range(_THREADS)]
        self._followers: dict[int, _Follower] = {}
        self._numbers = count(1)

    def admit(self, sequence: Sequence) -> int:
        """Returns the number on its stamps."""
        slot, guide = sequence.slot, sequence.guide
        if not guide:
            self._followers.pop(slot, None)
            return 0
        number, last_length = next(self._numbers) % _GUIDE_NUMBERS, sequence.prompt_length + sequence.max_tokens
        matcher = guide.matcher.deep_copy()
        follower = _Follower(slot, number, guide, matcher, sequence.length, last_length, sequence.end_ids)
        self._followers[slot] = follower
        if drafts := sequence.request.client_drafts:
            chain = range(-1, len(drafts.ids) - 1)
            self._threads[slot % _THREADS].submit(self._write_masks, follower, drafts.ids, chain).result()
        else:
            self._bits[slot, -1] = guide.next_mask()[: self._bits.shape[2]]
        return number

    def follow(self, plan: Plan, spec: RoundSpec, download: OutputDownload) -> None:
        """Prepares the masks of the round after this one."""
        if not self._followers or spec.strict:
            return
        by_thread = defaultdict(list)
        for entry, sequence in enumerate(plan.sequences):
            if sequence.guide:
                by_thread[sequence.slot % _THREADS].append((entry, self._followers[sequence.slot]))
        parents = self._config.parents(spec._replace(drafts=spec.proposals or 0))
        for thread, followers in by_thread.items():
            if self._is_inline:
                self._advance(followers, download, parents)
            else:
                self._threads[thread].submit(self._advance, followers, download, parents)

    def _advance(self, followers: list[tuple[int, _Follower]], download: OutputDownload, parents: Values[int]) -> None:
        report, drafts_from = download.wait(), 3 + self._config.max_drafts
        for entry, follower in followers:
            new, drafted, *_ = row = report[entry]
            if drafted < 0:
                continue
            tokens = row[2 : 2 + new]
            follower.length += new
            follower.has_ended |= follower.length >= follower.last_length or not follower.end_ids.isdisjoint(tokens)
            # If a token is refused, the loop's own matcher says so when it gets there.
            follower.has_ended = follower.has_ended or not follower.matcher.consume_tokens(tokens)
            self._write_masks(follower, row[drafts_from:], parents)

    def _write_masks(self, follower: _Follower, drafts: Values[int], parents: Values[int]) -> None:
        """No mask is needed after a draft that is not allowed. An ended sequence gets only the stamp, so that no
        round waits for it."""
        slot, bits, matchers = follower.slot, self._bits[follower.slot], {0: follower.matcher}
        try:
            for node in range(0 if follower.has_ended else 1 + len(parents)):
                if node:
                    parent, token = parents[node - 1] + 1, drafts[node - 1]
                    if parent not in matchers or token < 0 or not bits[parent, token // 32] >> (token % 32) & 1:
                        continue
                    matchers[node] = matchers[parent].deep_copy()
                    matchers[node].consume_token(token)
                bits[node] = mask_of(matchers[node])[: bits.shape[1]]
                self._stamps[slot] = stamp(follower.number, follower.length, node + 1)
            if follower.matcher.is_error() and not follower.has_ended:
                follower.guide.failure = follower.matcher.get_error()
        except Exception as error:  # Nothing else would see it on this thread, and the sequence would wait for ever.
            follower.guide.failure = repr(error)
        self._stamps[slot] = stamp(follower.number, follower.length, ALL_MASKS)
