"""Remembers the features of recent images."""

import hashlib
import threading
from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

import torch


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Features = TypeVar("Features", bound=_Sized)


def image_key(picture: bytes | torch.Tensor, cache_salt: str = "") -> bytes:
    return hashlib.sha256(cache_salt.encode()).digest() + _content_key(picture)


def _content_key(picture: bytes | torch.Tensor) -> bytes:
    # A cryptographic hash, because the cache is shared between callers who choose the content.
    if not isinstance(picture, torch.Tensor):
        return b"file" + hashlib.sha256(picture).digest()
    content = picture.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{picture.dtype}{list(picture.shape)}".encode() + hashlib.sha256(content.data).digest()


class FeatureCache(Generic[Features]):
    """Thread-safe; drops the least recently used."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._entries: OrderedDict[bytes, Features] = OrderedDict()
        self._lock = threading.Lock()
        self.used_bytes = 0

    def get(self, key: bytes) -> Features | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, features: Features) -> None:
        """`features` must own its memory: a view would keep more alive than is counted."""
        with self._lock:
            if key in self._entries or features.nbytes > self._capacity:
                return
            self._entries[key] = features
            self.used_bytes += features.nbytes
            while self.used_bytes > self._capacity:
                self.used_bytes -= self._entries.popitem(last=False)[1].nbytes
