"""Publishes what answered requests saw of the engine. Triton adds up the models that share a metric."""

from collections import deque

import triton_python_backend_utils as pb_utils

from draftline.serving.job import Job

_SECONDS = [0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30]
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From a request's arrival to its first token", _SECONDS),
    "time_per_token_seconds": ("Mean time between the tokens of a sequence", _SECONDS),
    "tokens_per_round": ("Mean tokens that a round gave a sequence", [1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 9]),
}


class LatencyMetrics:
    """Each observation is a round trip to the server, so they are noted first and published off the hot path."""

    def __init__(self) -> None:
        kind = pb_utils.MetricFamily.HISTOGRAM
        self._families = {
            name: pb_utils.MetricFamily(name=f"draftline_{name}", description=description, kind=kind)
            for name, (description, _) in _HISTOGRAMS.items()
        }
        self._histograms = {
            name: self._families[name].Metric(labels={}, buckets=buckets) for name, (_, buckets) in _HISTOGRAMS.items()
        }
        self._observations: deque[dict[str, float]] = deque()

    def note(self, job: Job) -> None:
        for answer in (answer for entry in job.entries for answer in entry if answer.token_count):
            usage = answer.usage
            figures = {"time_to_first_token_seconds": (usage.first_token_ns - job.arrival_ns) / 1e9}
            if answer.token_count > 1:
                seconds = (usage.last_token_ns - usage.first_token_ns) / 1e9
                figures["time_per_token_seconds"] = seconds / (answer.token_count - 1)
            if usage.rounds:
                figures["tokens_per_round"] = 1 + usage.accepted_draft_tokens / usage.rounds
            self._observations.append(figures)

    def publish(self) -> None:
        for _ in range(len(self._observations)):
            for name, value in self._observations.popleft().items():
                self._histograms[name].observe(value)
