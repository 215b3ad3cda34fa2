"""Errors that are meant for a person, each with one line naming the cause."""


class DraftlineError(Exception):
    """Base of the errors below."""


class InvalidRequest(DraftlineError, ValueError):
    """The caller can fix this by changing the request. Triton answers INVALID_ARGUMENT."""


class Overloaded(DraftlineError):
    """The same request may succeed later. Triton answers UNAVAILABLE."""


class SetupError(DraftlineError):
    """The operator can fix this by changing the settings, the checkpoint or the host."""


def first_line_of(error: BaseException) -> str:
    """A library's message may run to pages, or be empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
