"""A stream of pickles between two processes of one user."""

import copyreg
import os
import pickle
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from draftline.engine.output import Update, Usage

_CREDENTIALS = struct.Struct("iII")


def address_under(server_process: int) -> str:
    """An abstract socket, which leaves no file behind. Containers may share a network and repeat a process id."""
    return f"\0draftline-engine-{Path('/proc/self/ns/pid').stat().st_ino}-{server_process}"


class Connection:
    """One thread at a time may send, and one may receive."""

    def __init__(self, peer: socket.socket) -> None:
        _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if user != os.geteuid():  # A pickle can run code.
            peer.close()
            raise PermissionError(f"the other end of the engine's socket belongs to user {user}")
        self._socket, self._reader, self._writer = peer, peer.makefile("rb", 2**16), peer.makefile("wb", 2**16)

    @classmethod
    def to(cls, address: str) -> "Connection":
        peer = socket.socket(socket.AF_UNIX)
        try:
            peer.connect(address)
        except OSError:
            peer.close()
            raise
        return cls(peer)

    def send(self, message: object) -> None:
        _Pickler(self._writer, protocol=5).dump(message)
        self._writer.flush()

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (EOFError, pickle.UnpicklingError, ValueError) as error:
            raise ConnectionError("the connection was closed") from error

    def __iter__(self) -> Iterator[Any]:
        """Ends with the connection."""
        with suppress(OSError):
            while True:
                yield self.receive()

    def close(self) -> None:
        """Wakes whoever waits at either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for part in (self._reader, self._writer, self._socket):
            with suppress(OSError):
                part.close()


def _by_fields(kind: type) -> Callable[[Any], Any]:
    values = attrgetter(*(field.name for field in fields(kind)))
    return lambda record: (kind, values(record))


def _by_bytes(tensor: torch.Tensor) -> Any:
    """Torch's own way copies a view's whole storage, twice, with the GIL held."""
    return _tensor, (tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape)


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


class _Pickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {
        Update: _by_fields(Update),
        Usage: _by_fields(Usage),
        torch.Tensor: _by_bytes,
    }
