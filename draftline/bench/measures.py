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
    """As the server counts them; 0 if the client left before the count came."""
    accepted_drafts: int = 0
    rounds: int | None = None
    """Those after the prompt's. Only the gRPC port reports them."""


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    """In the order of the requests."""
    cpu_share: float
    """Of one core. Near 1, this process and not the server set the pace."""


Figures = dict[str, float]
Replies = Sequence[Reply]

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99}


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


def tokens_per_round(replies: Replies) -> float:
    """1 without speculation. Where rounds are not reported, each token that was no draft is taken to end one."""
    rounds = sum(
        max(reply.tokens - 1 - reply.accepted_drafts, 0) if reply.rounds is None else reply.rounds for reply in replies
    )
    return 1 + sum(reply.accepted_drafts for reply in replies) / max(rounds, 1)


def percentiles(values: Sequence[float]) -> Figures:
    return {name: float(np.percentile(values, rank)) for name, rank in PERCENTILES.items()} if values else {}


def per_token_ms(replies: Replies) -> list[float]:
    """Each answer's mean after its first token. Single gaps would mislead, since a round's tokens come together."""
    timed = (reply for reply in replies if len(reply.arrivals) > 1 and reply.tokens > 1)
    return [1000 * decoding_seconds([reply]) / (reply.tokens - 1) for reply in timed]


def first_token_ms(reply: Reply) -> float:
    return 1000 * (reply.arrivals[0] - reply.sent)


def decoding_seconds(replies: Replies) -> float:
    return sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)
