"""Counts the edited table rows in use. Requests with equal edits share one set."""

from dataclasses import dataclass
from itertools import count

from draftline.prompts.prompt import EmbeddingEdits


@dataclass
class _Entry:
    number: int
    edits: EmbeddingEdits
    users: int = 0


class EditPool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[bytes, _Entry] = {}
        self._numbers = count(1)

    def fits(self, edits: EmbeddingEdits) -> bool:
        held = sum(len(entry.edits.ids) for entry in self._entries.values())
        return edits.digest in self._entries or held + len(edits.ids) <= self._capacity

    def acquire(self, edits: EmbeddingEdits) -> int:
        if edits.digest not in self._entries:
            self._entries[edits.digest] = _Entry(next(self._numbers), edits)
        self._entries[edits.digest].users += 1
        return self._entries[edits.digest].number

    def release(self, edits: EmbeddingEdits) -> None:
        self._entries[edits.digest].users -= 1
        if not self._entries[edits.digest].users:
            del self._entries[edits.digest]

    def sets(self) -> dict[int, EmbeddingEdits]:
        """By ascending number."""
        return {entry.number: entry.edits for entry in self._entries.values()}
