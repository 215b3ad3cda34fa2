"""The way back to whoever sent a request."""

from collections.abc import Collection
from typing import Protocol

from draftline.errors import DraftlineError, InvalidRequest, Overloaded
from draftline.serving.protocol.entries import Values


class Cancelled(DraftlineError):
    """The caller no longer wants the answer. Triton answers CANCELLED."""


ERRORS_BY_STATUS: dict[str, type[DraftlineError]] = {
    "INVALID_ARGUMENT": InvalidRequest,
    "UNAVAILABLE": Overloaded,
    "CANCELLED": Cancelled,
}


class Channel(Protocol):
    @property
    def wanted(self) -> Collection[str]:
        """The outputs that the caller asked for."""

    def send(self, outputs: Values, is_last: bool) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def is_cancelled(self) -> bool: ...


def describe(error: BaseException) -> tuple[str, str]:
    """The error's status, and a message that repeats it for the routes on which codes are lost."""
    status = next((name for name, kind in ERRORS_BY_STATUS.items() if isinstance(error, kind)), "INTERNAL")
    kind = "" if isinstance(error, DraftlineError) else f"{type(error).__name__}: "
    return status, f"{status}: {kind}{error}"
