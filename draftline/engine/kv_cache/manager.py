"""Gives each sequence blocks as it grows, and keeps what it computed in the prefix cache."""

from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.snapshots import Snapshots
from draftline.engine.sequence import Sequence
from draftline.kernels.records import PAGE


class KVCacheManager:
    """The device runs ahead of the host, so a sequence holds blocks for all that its rounds in flight could write."""

    def __init__(self, pool: BlockPool, max_drafts: int, has_drafter: bool, snapshots: Snapshots | None = None) -> None:
        """`snapshots` is for a hybrid model."""
        self.pool, self._snapshots = pool, snapshots
        self._first_round = 2 * (max_drafts + 1)  # A client may bring drafts to a server that has no drafter.
        self._stride = max_drafts + 1 if has_drafter else 1

    @property
    def fullest_pool(self) -> BlockPool:
        return self.pool

    def spare_blocks(self, sequence: Sequence) -> int:
        """How many `admit` would leave free."""
        found = self._found_blocks(sequence)
        shared = self.pool.count_held(found[: self._usable(sequence, len(found))])
        return self.pool.free + shared - self._first_blocks(sequence)

    def tokens_to_prefill(self, sequence: Sequence) -> int:
        """For one that waits, an estimate."""
        if sequence.slot >= 0 or sequence.needs_context_logits:
            return sequence.prefill_length - sequence.num_computed_tokens
        return sequence.prefill_length - self._usable(sequence, self.pool.count_found(sequence.prefill_hashes)) * PAGE

    def admit(self, sequence: Sequence) -> None:
        """Gives it blocks for its whole prefill, the first of them from the prefix cache."""
        found = self._found_blocks(sequence)
        cached, usage = found[: self._usable(sequence, len(found))], sequence.usage
        self.pool.share(cached)
        sequence.blocks = cached
        sequence.draft_pages = [page for page, block in enumerate(cached) if block not in self.pool.undrafted]
        sequence.num_computed_tokens = sequence.num_cached_tokens = len(cached) * PAGE
        if not usage.first_scheduled_ns:
            usage.reused_blocks = min(len(cached), sequence.prompt_length // PAGE)
        if self._snapshots:
            self._snapshots.admit(sequence, len(found))
        self._grow(sequence, self._first_blocks(sequence) - len(cached))

    def begin_round(self) -> None:
        if self._snapshots:
            self._snapshots.begin_round()

    def chunk_end(self, sequence: Sequence) -> int:
        """How far its next prefill chunk may go."""
        return self._snapshots.chunk_end(sequence) if self._snapshots else sequence.prefill_length

    def note_decodes(self, sequences: list[Sequence]) -> None:
        """Before a round of theirs is counted as in flight."""
        if self._snapshots:
            for sequence in sequences:
                self._snapshots.note_decode(sequence, sequence.length + sequence.in_flight * self._stride)

    def reserve(self, decoding: list[Sequence], rounds: int = 1) -> bool:
        """Gives each its blocks for so many more rounds, if there are enough for all."""
        lacking = [(sequence, count) for sequence in decoding if (count := self._blocks_to_decode(sequence, rounds))]
        if sum(count for _, count in lacking) > self.pool.free:
            return False
        for sequence, count in lacking:
            self._grow(sequence, count)
        return True

    def widen(self, decoding: list[Sequence], extra: int) -> bool:
        """Makes room for so many more drafts in the round that each has just been booked for, if it can for all."""
        for sequence in decoding:
            sequence.extra_reach += extra
        if not (has_room := self.reserve(decoding, rounds=0)):
            self.end_widening(decoding, extra)
        return has_room

    def end_widening(self, decoding: list[Sequence], extra: int) -> None:
        for sequence in decoding:
            sequence.extra_reach -= extra

    def cache_prefill(self, sequence: Sequence, start: int) -> None:
        """Even the round that computes them may share the blocks: a layer caches all its tokens before any attends."""
        pages = slice(start // PAGE, sequence.num_computed_tokens // PAGE)
        self.pool.publish(sequence.blocks[pages], sequence.prefill_hashes[pages])
        if self._snapshots:
            self._snapshots.note_chunk(sequence, start)

    def free(self, sequence: Sequence) -> None:
        """Safe with rounds in flight: they write past what is published, and a new holder's are queued behind them."""
        if sequence.length > len(sequence.prefill_ids):  # The last token was chosen, but perhaps never read.
            self._cache_answer(sequence, sequence.block_hashes(sequence.text()[:-1]))
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        if self._snapshots:
            self._snapshots.free(sequence)

    def _cache_answer(self, sequence: Sequence, keys: list[bytes]) -> None:
        self.pool.publish(sequence.blocks, keys, sequence.drafted_blocks)

    def _blocks_to_decode(self, sequence: Sequence, rounds: int) -> int:
        """How many it lacks for so many more rounds, and for the drafts that follow them."""
        reach = sequence.length + (sequence.in_flight + rounds + 1) * self._stride + sequence.extra_reach
        return max(-(-reach // PAGE) - len(sequence.blocks), 0)

    def _grow(self, sequence: Sequence, count: int) -> None:
        sequence.draft_pages += range(len(sequence.blocks), len(sequence.blocks) + count)
        sequence.blocks += self.pool.take(count)
        sequence.usage.new_blocks += count

    def _first_blocks(self, sequence: Sequence) -> int:
        return -(-(len(sequence.prefill_ids) + self._first_round) // PAGE)

    def _usable(self, sequence: Sequence, found: int) -> int:
        """Of so many cached blocks. A hybrid can resume only at a snapshot."""
        return self._snapshots.usable(sequence.prefill_hashes, found) if self._snapshots else found

    def _found_blocks(self, sequence: Sequence) -> list[int]:
        if sequence.needs_context_logits:
            return []
        # The last token is always computed, for its logits.
        return self.pool.find(sequence.prefill_hashes[: (len(sequence.prefill_ids) - 1) // PAGE])
