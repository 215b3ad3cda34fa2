"""A typed client for a Draftline server. Imports no torch."""

from typing import TYPE_CHECKING, Any

from draftline_client.answer import Answer, Chunk
from draftline_client.errors import CancelledError, InvalidRequestError, RequestError, UnavailableError
from draftline_client.generator import Generator, Stream
from draftline_client.options import Options

if TYPE_CHECKING:
    from draftline_client.client import Client

__all__ = [
    "Answer",
    "CancelledError",
    "Chunk",
    "Client",
    "Generator",
    "InvalidRequestError",
    "Options",
    "RequestError",
    "Stream",
    "UnavailableError",
]


def __getattr__(name: str) -> Any:
    # The server's models read the tensor table from this package, and should not each load gRPC.
    if name == "Client":
        from draftline_client.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
