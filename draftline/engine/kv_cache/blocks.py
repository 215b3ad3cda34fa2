"""Who holds which block of the KV cache, and which free blocks are still worth finding."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Hands out blocks 1 to `size`. Block 0 takes the writes of padding."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Published blocks that nobody holds, the longest unused first."""
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.undrafted: set[int] = set()
        """Published blocks that only the target filled."""

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The published blocks for as many of the first keys as have one."""
        blocks = []
        for key in keys:
            if key not in self._by_key:
                break
            blocks.append(self._by_key[key])
        return blocks

    def block_of(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def count_found(self, keys: Sequence[bytes]) -> int:
        """An estimate of `len(find(keys))` that takes no time. It holds since a prefix is evicted from its end."""
        return bisect_left(keys, True, key=lambda key: key not in self._by_key)

    def count_held(self, blocks: Iterable[int]) -> int:
        return sum(block in self._holders for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a holder to blocks that `find` gave."""
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def take(self, count: int) -> list[int]:
        """Blocks to write in. So many must be free."""
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self._holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def publish(self, blocks: Iterable[int], keys: Iterable[bytes], drafted: int | None = None) -> None:
        """Lets later sequences find full blocks by their content. The drafter filled the first `drafted`, or all."""
        for number, (block, key) in enumerate(zip(blocks, keys, strict=False)):
            if key not in self._by_key and block not in self._key_of:
                self._by_key[key], self._key_of[block] = block, key
                if drafted is not None and number >= drafted:
                    self.undrafted.add(block)

    def release(self, blocks: list[int], is_first_to_go: bool = False) -> None:
        for block in reversed(blocks):  # A prefix outlives its continuation, which is no use without it.
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
                if is_first_to_go:
                    self._idle.move_to_end(block, last=False)
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_key[self._key_of.pop(block)]
        self.undrafted.discard(block)
        return block
