"""Figures from the replies of one run."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Reply:
    sent: float
    arrivals: list[float]
    """When chunks came. Those that came in one read count once, as a user would see them."""
    text: str
    tokens: int
    """As the server's `usage` counts them; 0 if the client left before it came."""


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    """In the order of the requests."""
    cpu_share: float
    """Of one core. Near 1, this process and not the server set the pace."""


Figures = dict[str, float]
Replies = Sequence[Reply]


def throughput(replies: Replies) -> Figures:
    """All generated tokens over the wall time, first tokens included."""
    wall = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    return {"tok/s": sum(reply.tokens for reply in replies) / wall}


def first_token(replies: Replies) -> Figures:
    return {"first token, ms": statistics.median(map(first_token_ms, replies))}


def worst_first_token(replies: Replies) -> Figures:
    return {"worst first token, ms": max(map(first_token_ms, replies))}


def decoding(replies: Replies) -> Figures:
    """The tokens after each answer's first over the time after it. An answer in one chunk has no such time."""
    timed = [reply for reply in replies if len(reply.arrivals) > 1]
    return {"decoding, tok/s": sum(reply.tokens - 1 for reply in timed) / decoding_seconds(timed)} if timed else {}


def gaps(replies: Replies) -> Figures:
    pauses = 1000 * np.concatenate([np.diff(reply.arrivals) for reply in replies])
    if not pauses.size:
        return {}
    median, high, longest = map(float, np.percentile(pauses, [50, 95, 100]))
    return {"median gap, ms": median, "95th percentile gap, ms": high, "longest gap, ms": longest}


def first_token_ms(reply: Reply) -> float:
    return 1000 * (reply.arrivals[0] - reply.sent)


def decoding_seconds(replies: Replies) -> float:
    return sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
