"""The books of a model with sliding layers.

Those layers have a pool of their own, in which a sequence holds only its window and what it is about to write. A
prompt resumes from the prefix cache where that has all the full layers' blocks, and a whole window of these.
"""

from draftline.engine.kv_cache.blocks import BlockPool
from draftline.engine.kv_cache.manager import KVCacheManager
from draftline.engine.sequence import Sequence
from draftline.kernels.records import PAGE


def most_sliding_blocks(window: int, ahead: int) -> int:
    """That a sequence holds, if it may write so many positions after its window."""
    return (window + ahead) // PAGE + 4


class SlidingCacheManager(KVCacheManager):
    def __init__(
        self, pool: BlockPool, max_drafts: int, has_drafter: bool, sliding_pool: BlockPool, window: int, chunk: int
    ) -> None:
        """`chunk` is the most tokens that a round reads of a prompt."""
        super().__init__(pool, max_drafts, has_drafter)
        self.sliding_pool, self._window, self._chunk = sliding_pool, window, chunk
        self._holders: dict[Sequence, None] = {}

    @property
    def fullest_pool(self) -> BlockPool:
        return max(self.sliding_pool, self.pool, key=lambda pool: pool.used / pool.size)

    def spare_blocks(self, sequence: Sequence) -> int:
        pool, pages = self.sliding_pool, self._usable(sequence, len(self._found_blocks(sequence)))
        cached = self._cached_window(sequence, pages)
        taken = self._prefill_pages(sequence, pages * PAGE) - pages + len(cached) - pool.count_held(cached)
        return min(super().spare_blocks(sequence), pool.free - taken)

    def admit(self, sequence: Sequence) -> None:
        sequence.shared_length = len(self._found_blocks(sequence)) * PAGE
        super().admit(sequence)
        start = sequence.num_cached_tokens
        self.sliding_pool.share(cached := self._cached_window(sequence, start // PAGE))
        sequence.passed_pages = self._first_page(start)
        fresh = self.sliding_pool.take(self._prefill_pages(sequence, start) - start // PAGE)
        sequence.sliding_blocks = [0] * sequence.passed_pages + cached + fresh
        self._holders[sequence] = None

    def begin_round(self) -> None:
        """Safe with rounds in flight: a block's next writer is queued behind them."""
        for sequence in self._holders:
            position = sequence.num_computed_tokens if sequence.is_prefilling else sequence.length - 1
            if (first := self._first_page(position)) > sequence.passed_pages:
                self._release(sequence, first)

    def reserve(self, decoding: list[Sequence], rounds: int = 1) -> bool:
        """Those that are prefilling also get theirs for the next chunk."""
        wanted = [(s, len(s.blocks) + self._blocks_to_decode(s, rounds)) for s in decoding]
        wanted += [(s, self._prefill_pages(s, s.num_computed_tokens)) for s in self._holders if s.is_prefilling]
        lacking = [(s, count) for s, pages in wanted if (count := pages - len(s.sliding_blocks)) > 0]
        if sum(count for _, count in lacking) > self.sliding_pool.free or not super().reserve(decoding, rounds):
            return False
        for sequence, count in lacking:
            sequence.sliding_blocks += self.sliding_pool.take(count)
        return True

    def cache_prefill(self, sequence: Sequence, start: int) -> None:
        super().cache_prefill(sequence, start)
        pages = slice(start // PAGE, sequence.num_computed_tokens // PAGE)
        self.sliding_pool.publish(sequence.sliding_blocks[pages], sequence.prefill_hashes[pages])

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        self.sliding_pool.release(sequence.sliding_blocks[sequence.passed_pages :])
        sequence.sliding_blocks = []
        del self._holders[sequence]

    def _cache_answer(self, sequence: Sequence, keys: list[bytes]) -> None:
        super()._cache_answer(sequence, keys)
        self.sliding_pool.publish(sequence.sliding_blocks[sequence.passed_pages :], keys[sequence.passed_pages :])

    def _usable(self, sequence: Sequence, found: int) -> int:
        """Of so many cached blocks, how many end with a whole window."""
        keys, block_of = sequence.prefill_hashes, self.sliding_pool.block_of
        while True:
            gaps = (page for page in range(self._first_page(found * PAGE), found) if not block_of(keys[page]))
            if (gap := next(gaps, None)) is None:
                return found
            found = gap

    def _first_page(self, position: int) -> int:
        """That a row there sees, or any row of its block: the prefix cache resumes at a block's start."""
        return max(position // PAGE * PAGE - self._window + 1, 0) // PAGE

    def _cached_window(self, sequence: Sequence, pages: int) -> list[int]:
        return self.sliding_pool.find(sequence.prefill_hashes[self._first_page(pages * PAGE) : pages])

    def _prefill_pages(self, sequence: Sequence, start: int) -> int:
        """How far its blocks must reach. It takes a window's worth at once, or it might start and soon be preempted."""
        reach = max(start, self._window) + self._chunk + self._first_round
        return min(-(-reach // PAGE), self._first_blocks(sequence))

    def _release(self, sequence: Sequence, end: int) -> None:
        """A later prompt is likely to resume at this one's end, or where it parted from a cached one. Other blocks
        are evicted first, or else one long text would flush the pool."""
        places = sequence.shared_length, len(sequence.prefill_ids)
        kept = [range(self._first_page(place - PAGE), place // PAGE) for place in places]
        for page in range(sequence.passed_pages, end):
            self.sliding_pool.release([sequence.sliding_blocks[page]], not any(page in pages for pages in kept))
        sequence.passed_pages = end
