"""A typed client for a Draftline server. Imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from draftline_client.answer import Answer, Chunk, TokenScore, ToolCall
from draftline_client.errors import CancelledError, InvalidRequestError, RequestError, UnavailableError
from draftline_client.generator import Generator, Stream
from draftline_client.options import Options

if TYPE_CHECKING:
    from draftline_client.aio.client import AsyncClient
    from draftline_client.aio.stream import AsyncStream
    from draftline_client.client import Client

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "CancelledError",
    "Chunk",
    "Client",
    "Generator",
    "InvalidRequestError",
    "Options",
    "RequestError",
    "Stream",
    "TokenScore",
    "ToolCall",
    "UnavailableError",
]
# The server's models read the tensor table from this package, and should not each load gRPC and asyncio.
_LOADED_ON_USE = {"AsyncClient": "aio.client", "AsyncStream": "aio.stream", "Client": "client"}


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_USE:
        return getattr(import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
