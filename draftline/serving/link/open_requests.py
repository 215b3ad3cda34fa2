"""The books that both ends of the link keep alike, so that neither has to say when a request is over."""

from typing import Generic, TypeVar

from draftline.engine.output import Update

Held = TypeVar("Held")


class OpenRequests(Generic[Held]):
    """Holds something for each request, by its number, until all its sequences have ended. Thread-safe."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[Held, set[int]]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def add(self, number: int, held: Held, sequences: int) -> None:
        self._open[number] = held, set(range(sequences))

    def note(self, number: int, event: Update | Exception) -> Held | None:
        """None if the request was over before, as with `end`."""
        if isinstance(event, Exception):
            return self.end(number)
        if event.finish_reason:
            return self.end(number, event.sequence_index)
        return entry[0] if (entry := self._open.get(number)) else None

    def end(self, number: int, sequence_index: int | None = None) -> Held | None:
        """Ends one sequence, or all."""
        if not (entry := self._open.get(number)):
            return None
        held, running = entry
        running.difference_update(list(running) if sequence_index is None else [sequence_index])
        if not running:
            self._open.pop(number, None)
        return held

    def end_all(self) -> list[Held]:
        return [held for number in list(self._open) if (held := self.end(number)) is not None]
