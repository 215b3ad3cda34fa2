"""What a frontend needs of an engine, whether in its own process or in another."""

from typing import Protocol

from draftline.engine.output import Listener
from draftline.engine.request import Request


class AnyTicket(Protocol):
    def cancel(self) -> None: ...

    def stop(self, sequence_index: int) -> None: ...


class AnyEngine(Protocol):
    vocab_size: int
    hidden_size: int
    max_context: int
    failure: Exception | None

    def submit(self, request: Request, listener: Listener) -> AnyTicket: ...

    def draft_engine(self) -> "AnyEngine": ...

    def close(self) -> None: ...
