"""Gives adapters their places on the device. One that nobody uses stays until its place is needed."""

from dataclasses import dataclass

from draftline.models.adapters.adapter import Adapter


@dataclass
class _Place:
    number: int
    users: int = 0


class AdapterPool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._places: dict[bytes, _Place] = {}
        """By digest. Of those without users, the one that has had none for longest comes first."""

    def fits(self, adapter: Adapter) -> bool:
        return adapter.digest in self._places or len(self._places) < self._capacity or self._idlest() is not None

    def acquire(self, adapter: Adapter) -> int:
        """Returns its number, from 1 up."""
        if adapter.digest not in self._places:
            idlest = self._idlest() if len(self._places) == self._capacity else None
            self._places[adapter.digest] = self._places.pop(idlest) if idlest else _Place(len(self._places) + 1)
        self._places[adapter.digest].users += 1
        return self._places[adapter.digest].number

    def release(self, adapter: Adapter) -> None:
        place = self._places[adapter.digest] = self._places.pop(adapter.digest)
        place.users -= 1

    def _idlest(self) -> bytes | None:
        return next((digest for digest, place in self._places.items() if not place.users), None)
