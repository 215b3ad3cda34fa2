"""What a failed request raises."""

import re

# gRPC streams and Triton's calls between models drop status codes, so the server repeats them in the text.
_STATUS = re.compile(r"\b(INVALID_ARGUMENT|UNAVAILABLE|CANCELLED|INTERNAL): ")


class RequestError(Exception):
    """Base of the errors below, and itself a fault of the server."""


class InvalidRequestError(RequestError, ValueError):
    """The request must be changed."""


class UnavailableError(RequestError):
    """The server is full, stopping or out of reach. The same request may succeed later."""


class CancelledError(RequestError):
    """The request was cancelled, or ran out of time."""


_BY_STATUS: dict[str, type[RequestError]] = {
    "INVALID_ARGUMENT": InvalidRequestError,
    "UNAVAILABLE": UnavailableError,
    "CANCELLED": CancelledError,
    "DEADLINE_EXCEEDED": CancelledError,
}


def split_status(message: str, default: str = "INTERNAL") -> tuple[str, str]:
    """The status that a server's message names, and the text after it."""
    match = _STATUS.search(message)
    return (match[1], message[match.end() :]) if match else (default, message)


def error_for(message: str, status: str = "INTERNAL") -> RequestError:
    status, text = split_status(message, status)
    return _BY_STATUS.get(status, RequestError)(text)
