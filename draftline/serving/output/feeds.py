"""Feeds: long-lived calls, each of which carries the new tokens of many requests in one response.

A send costs as much as detokenizing for a dozen streams, at both ends, so a crowd cannot have one for each chunk.
"""

import json
import logging
import time
from collections.abc import Callable, Collection

from draftline.errors import InvalidRequest, Overloaded
from draftline.serving.protocol.channel import Channel
from draftline.serving.protocol.entries import strings

log = logging.getLogger(__name__)

Call = tuple[str, str, str]
"""A tool call's id, name and arguments."""
News = tuple[int, str, list[int]] | tuple[int, str, list[int], str, list[Call]]
"""The count of tokens before these, and the new text and ids; for a parsed answer, also its reasoning and calls."""
Preview = tuple[object, ...]
"""A request's id, followed by its news."""

_SECONDS_BETWEEN_CHECKS = 1.0
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Feeds:
    """Used by the output processor's thread alone. No answer depends on a feed, so one may end at any time."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._channels: dict[bytes, Channel] = {}
        self._unsent: dict[bytes, list[Preview]] = {}
        self._recently_used: set[bytes] = set()
        self._next_check = 0.0

    def __contains__(self, feed_id: bytes) -> bool:
        return feed_id in self._channels

    def __len__(self) -> int:
        return len(self._channels)

    def open(self, feed_id: bytes, channel: Channel) -> None:
        if feed_id in self._channels:
            _try(channel.fail, InvalidRequest("open_feed names a feed that is open already; draw a new id"))
        elif len(self._channels) >= self._most:
            _try(channel.fail, Overloaded(f"{self._most} feeds are open, which is limits.max_queue_depth"))
        else:
            self._channels[feed_id] = channel
            self._recently_used.add(feed_id)

    def add(self, feed_id: bytes, request_id: str, news: News) -> None:
        self._unsent.setdefault(feed_id, []).append((request_id, *news))

    def flush(self) -> None:
        while self._unsent:
            feed_id, previews = self._unsent.popitem()
            self._recently_used.add(feed_id)
            if not _send(self._channels[feed_id], previews, is_last=False):
                self._close(feed_id)

    def close_unused(self, awaited: Callable[[], Collection[bytes]]) -> None:
        """`awaited` gives the feeds that requests in flight name."""
        if self._channels and (now := time.monotonic()) >= self._next_check:
            in_use, self._recently_used = self._recently_used.union(awaited()), set()
            self._next_check = now + _SECONDS_BETWEEN_CHECKS
            for feed_id, channel in list(self._channels.items()):
                if feed_id not in in_use or channel.is_cancelled():
                    self._close(feed_id)

    def close_all(self) -> None:
        for feed_id in list(self._channels):
            self._close(feed_id)

    def _close(self, feed_id: bytes) -> None:
        _send(self._channels.pop(feed_id), self._unsent.pop(feed_id, []), is_last=True)


def _send(channel: Channel, previews: list[Preview], is_last: bool) -> bool:
    return _try(channel.send, {"previews": strings(_encode(previews))[None]}, is_last)


def _try(respond: Callable[..., None], *arguments: object) -> bool:
    try:
        respond(*arguments)
    except Exception:  # One feed's trouble must not stop the thread that serves every request.
        log.exception("a feed failed; its requests go on without it")
        return False
    return True
