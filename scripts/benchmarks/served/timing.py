"""Times one case on several servers, in turn."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from draftline.bench.http_load import LoadError, send
from draftline.bench.measures import Run, decoding_seconds
from scripts.benchmarks.machine import used_gib
from scripts.benchmarks.method import Figures
from scripts.benchmarks.served.cases import Case
from scripts.benchmarks.served.endpoint import Endpoint
from scripts.benchmarks.served.workload import Material, Workload

_SECONDS_TO_PUBLISH = 0.6
"""A server's counters lag behind its work."""


@dataclass(frozen=True)
class Effort:
    repeats: int
    seconds: float
    """A load is not repeated if that would take it past this much time on the server."""
    patience: float


@dataclass
class Outcome:
    """Of one case on one server."""

    runs: dict[str, list[Figures]] = field(default_factory=dict)
    """By the load's title."""
    derived: Figures = field(default_factory=dict)
    cpu_share: float = 0
    """The highest of any run."""
    answers: list[str] = field(default_factory=list)
    """Of the first run."""
    error: str | None = None
    seconds: float = 0
    decoding_seconds: float = 0

    @property
    def repeats(self) -> int:
        return min(map(len, self.runs.values()), default=0)

    def figures(self) -> Figures:
        medians = {
            f"{title}, {measure}": statistics.median(run[measure] for run in runs if measure in run)
            for title, runs in self.runs.items()
            for measure in dict.fromkeys(measure for run in runs for measure in run)
        }
        if len(self.runs) == 2 and all(f"{title}, tok/s" in medians for title in self.runs):
            first, second = self.runs
            medians[f"{second}, over {first}"] = medians[f"{second}, tok/s"] / medians[f"{first}, tok/s"]
            if all(speeds := [medians.get(f"{title}, decoding, tok/s", 0) for title in self.runs]):
                medians[f"{second}, decoding, over {first}"] = speeds[1] / speeds[0]
        return medians | self.derived


class Timing:
    def __init__(self, case: Case, servers: Mapping[str, Endpoint], material: Material, effort: Effort) -> None:
        self._case, self._servers, self._material, self._effort = case, servers, material, effort
        self._outcomes = {name: Outcome() for name in servers}

    def run(self, seed: int) -> dict[str, Outcome]:
        """Every server gets the same requests."""
        case = self._case
        stem = f"{seed} {case.same_requests_as or case.name}"
        if not case.is_cold:
            for name in self._servers:
                for title in case.loads:
                    self._send(name, title, Workload(self._material, f"{stem} {title} warm-up", is_warm_up=True))
        before = self._counters()
        for repeat in range(1 if case.is_cold or case.reads_memory else self._effort.repeats):
            sides = [(name, title) for name in self._servers if self._has_time(name) for title in case.loads]
            for name, title in sides[:: -1 if repeat % 2 else 1]:  # So that drift favours no side.
                if run := self._send(name, title, Workload(self._material, f"{stem} {title} {repeat}")):
                    self._note(self._outcomes[name], title, run)
        for name, counters in self._counters().items():
            self._note_counters(self._outcomes[name], before[name], counters)
        for outcome in self._outcomes.values():
            if case.derive and not outcome.error:
                outcome.derived |= case.derive(outcome.figures())
        return self._outcomes

    def _has_time(self, name: str) -> bool:
        outcome = self._outcomes[name]
        per_load = outcome.seconds / len(self._case.loads)
        return not outcome.repeats or per_load * (1 + 1 / outcome.repeats) <= self._effort.seconds

    def _send(self, name: str, title: str, workload: Workload) -> Run | None:
        outcome = self._outcomes[name]
        if outcome.error is None:
            try:
                return send(self._servers[name].url, self._case.loads[title](workload), self._effort.patience)
            except LoadError as error:  # The other servers and cases are still worth their minutes.
                outcome.error = f"{title}: {error}"
        return None

    def _note(self, outcome: Outcome, title: str, run: Run) -> None:
        replies = run.replies
        figures = {name: value for measure in self._case.measures for name, value in measure(replies).items()}
        if self._case.reads_memory and torch.cuda.is_available():
            figures["GPU memory in use, MiB"] = 1024 * used_gib()
        outcome.runs.setdefault(title, []).append(figures)
        outcome.cpu_share = max(outcome.cpu_share, run.cpu_share)
        outcome.answers = outcome.answers or [reply.text for reply in replies]
        outcome.seconds += max(reply.arrivals[-1] for reply in replies) - replies[0].sent
        outcome.decoding_seconds += decoding_seconds(replies)

    def _counters(self) -> dict[str, Figures]:
        if not self._case.reads_counters:
            return {}
        time.sleep(_SECONDS_TO_PUBLISH)
        return {name: server.metrics() for name, server in self._servers.items()}

    def _note_counters(self, outcome: Outcome, before: Figures, after: Figures) -> None:
        if outcome.error:
            return
        (title,) = outcome.runs
        added = {name: value - before.get(name, 0) for name, value in after.items() if name.endswith("_total")}
        if preemptions := [count for name, count in added.items() if "preempt" in name and "token" not in name]:
            outcome.derived[f"{title}, preemptions"] = sum(preemptions) / outcome.repeats
        if rounds := added.get("draftline_sequence_rounds_total"):
            outcome.derived[f"{title}, mean round, ms"] = 1000 * outcome.decoding_seconds / rounds
