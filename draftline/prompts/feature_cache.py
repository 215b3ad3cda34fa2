"""Remembers the features of recent images."""

import hashlib
import threading
from collections import OrderedDict

import torch

from draftline.prompts.pictures import EncodedPicture, Picture


def image_key(picture: Picture, cache_salt: str = "") -> bytes:
    return hashlib.sha256(cache_salt.encode()).digest() + _content_key(picture)


def _content_key(picture: Picture) -> bytes:
    # A cryptographic hash, because the cache is shared between callers who choose the content.
    if not isinstance(picture, torch.Tensor):
        return b"file" + hashlib.sha256(picture).digest()
    content = picture.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{picture.dtype}{list(picture.shape)}".encode() + hashlib.sha256(content.data).digest()


class FeatureCache:
    """Thread-safe; drops the least recently used."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._entries: OrderedDict[bytes, EncodedPicture] = OrderedDict()
        self._lock = threading.Lock()
        self.used_bytes = 0

    def get(self, key: bytes) -> EncodedPicture | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, picture: EncodedPicture) -> None:
        """Its features must own their memory: a view would keep more alive than is counted."""
        with self._lock:
            if key in self._entries or picture.features.nbytes > self._capacity:
                return
            self._entries[key] = picture
            self.used_bytes += picture.features.nbytes
            while self.used_bytes > self._capacity:
                self.used_bytes -= self._entries.popitem(last=False)[1].features.nbytes
