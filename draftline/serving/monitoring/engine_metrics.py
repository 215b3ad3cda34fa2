"""Publishes the engine's figures through Triton, so that a bare tritonserver has them too."""

from collections.abc import Iterable
from typing import Any

import triton_python_backend_utils as pb_utils

from draftline.engine.output import EngineStats
from draftline.serving.monitoring.latencies import Figures

_SECONDS = [0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30]
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From a request's arrival to its first token", _SECONDS),
    "time_per_token_seconds": ("Mean time between the tokens of a sequence", _SECONDS),
    "tokens_per_round": ("Mean tokens that a round gave a sequence", [1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 9]),
}
_GAUGES = {
    "queue_depth": "Sequences and requests waiting for a place in the batch",
    "running_sequences": "Sequences in the batch",
    "kv_cache_used_blocks": "Cache blocks held by running sequences",
    "kv_cache_blocks": "Cache blocks in all",
    "draft_length": "Draft length for requests that leave it to the server",
}
_COUNTERS = {
    "prompt_tokens_total": "Prompt tokens",
    "cached_prompt_tokens_total": "Prompt tokens found in the prefix cache",
    "generated_tokens_total": "Generated tokens",
    "sequence_rounds_total": "Rounds, summed over sequences",
    "preemptions_total": "Times that a running sequence gave up its cache blocks, to be resumed later",
    "drafted_tokens_total": "Drafts verified, by position in the draft",
    "accepted_tokens_total": "Drafts accepted, by position in the draft",
}


class EngineMetrics:
    """Each change is a round trip to the server, so changes are noted first and published off the hot path."""

    def __init__(self) -> None:
        kinds = pb_utils.MetricFamily
        self._families = {
            name: pb_utils.MetricFamily(name=f"draftline_{name}", description=description, kind=kind)
            for kind, descriptions in (
                (kinds.HISTOGRAM, {name: text for name, (text, _) in _HISTOGRAMS.items()}),
                (kinds.GAUGE, _GAUGES),
                (kinds.COUNTER, _COUNTERS),
            )
            for name, description in descriptions.items()
        }
        self._histograms = {
            name: self._families[name].Metric(labels={}, buckets=buckets) for name, (_, buckets) in _HISTOGRAMS.items()
        }
        self._published: dict[tuple[str, int | None], tuple[Any, int]] = {}

    def publish(self, stats: EngineStats, unprepared_requests: int, answers: Iterable[Figures]) -> None:
        for figures in answers:
            for name, value in figures.items():
                self._histograms[name].observe(value)
        self._set("queue_depth", stats.waiting + unprepared_requests)
        self._set("running_sequences", stats.running)
        self._set("kv_cache_used_blocks", stats.used_blocks)
        self._set("kv_cache_blocks", stats.total_blocks)
        self._set("draft_length", stats.draft_length)
        for name in ("prompt_tokens", "cached_prompt_tokens", "generated_tokens", "sequence_rounds", "preemptions"):
            self._set(f"{name}_total", getattr(stats, name))
        for position, count in enumerate(stats.drafted_by_position, start=1):
            self._set("drafted_tokens_total", count, position)
        for position, count in enumerate(stats.accepted_by_position, start=1):
            self._set("accepted_tokens_total", count, position)

    def _set(self, name: str, value: int, position: int | None = None) -> None:
        labels = {} if position is None else {"position": str(position)}
        metric, before = self._published.get((name, position)) or (self._families[name].Metric(labels), 0)
        if value != before:
            metric.increment(value - before)  # For gauges too: `set` would keep the GIL for its round trip.
        self._published[name, position] = (metric, value)
