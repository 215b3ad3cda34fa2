"""The loads and measures of the cases about long prompts."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from draftline.bench.http_load import Load
from draftline.bench.measures import Replies, Reply, decoding_seconds, first_token_ms
from scripts.benchmarks.method import Figures
from scripts.benchmarks.served.workload import Workload
from scripts.benchmarks.shapes import LLAMA_8B, prefill_operations

LENGTHS = {f"{length:,} tokens": length for length in (12_000, 30_000, 120_000)}
_STREAMS, _LONG_PROMPT_DELAY, _NEWCOMER_DELAYS = 8, 0.3, (0.8, 1.3, 1.8, 2.3)


def plain_then_drafts(length: int, drafts: int = 5) -> Callable[[Workload], Load]:
    """One prompt twice; the second time it is cached. A round takes as long whether its drafts pass or not."""

    def make(w: Workload) -> Load:
        prompt = w.ids(length)
        return Load([w.completion(prompt, 64), w.completion(prompt, 256, num_draft_tokens=drafts)], clients=1)

    return make


def round_costs(replies: Replies) -> Figures:
    plain, drafting = replies
    figures = {"first token, ms": first_token_ms(plain)}
    if min(len(reply.arrivals) for reply in replies) > 1:
        step, verifying = _round_ms(plain), _round_ms(drafting)
        figures |= {"plain step, ms": step, "round with drafts, ms": verifying, "over a step": verifying / step}
    return figures


def growth(figures: Figures) -> Figures:
    (short, short_length), *_, (long, long_length) = LENGTHS.items()
    arithmetic = prefill_operations(LLAMA_8B, long_length) / prefill_operations(LLAMA_8B, short_length)
    return {
        f"{long} over {short}, first token": figures[f"{long}, first token, ms"] / figures[f"{short}, first token, ms"],
        f"{long} over {short}, the 8B shape's arithmetic": arithmetic,
    }


def streams_and_newcomers(w: Workload) -> Load:
    """Streams run, then one long prompt comes, then short ones."""
    long = replace(w.completion(w.ids(60_000), 1), delay=w.seconds(_LONG_PROMPT_DELAY))
    newcomers = [replace(w.completion(w.ids(512), 1), delay=w.seconds(delay)) for delay in _NEWCOMER_DELAYS]
    requests = [long, *newcomers, *w.random_ids(_STREAMS, 64, 256)]
    return Load(requests, len(requests))


def while_it_is_read(replies: Replies) -> Figures:
    """Only gaps and newcomers that overlap the long prompt's reading count."""
    long, newcomers, streams = replies[0], replies[1:-_STREAMS], replies[-_STREAMS:]
    start, end = long.sent, long.arrivals[0]
    figures = {"its first token, ms": first_token_ms(long)}
    if waits := [first_token_ms(reply) for reply in newcomers if start < reply.sent < end]:
        figures["a newcomer's first token, ms"] = statistics.median(waits)
    spans = [span for reply in streams for span in pairwise(reply.arrivals)]
    if gaps := [1000 * (after - before) for before, after in spans if after > start and before < end]:
        figures |= {"streams' median gap, ms": statistics.median(gaps), "streams' longest gap, ms": max(gaps)}
    return figures


def while_all_decode(replies: Replies) -> Figures:
    """From the last first token to the first last one, when no prompt is being read."""
    start, end = max(reply.arrivals[0] for reply in replies), min(reply.arrivals[-1] for reply in replies)
    if start >= end:
        return {}
    shares = (sum(start < time <= end for time in reply.arrivals) / len(reply.arrivals) for reply in replies)
    tokens = sum(share * reply.tokens for share, reply in zip(shares, replies, strict=True))
    return {"while all decode, tok/s": tokens / (end - start)}


def _round_ms(reply: Reply) -> float:
    return 1000 * decoding_seconds([reply]) / max(reply.tokens - 1 - reply.accepted_drafts, 1)
