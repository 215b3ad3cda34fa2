"""What answered requests saw of the engine, kept until the orchestrator publishes it."""

from collections import deque

from draftline.serving.output.job import Job

Figures = dict[str, float]
"""Of one sequence, by histogram."""


class Latencies:
    """Thread-safe."""

    def __init__(self) -> None:
        self._noted: deque[Figures] = deque()

    def note(self, job: Job) -> None:
        for answer in (answer for entry in job.entries for answer in entry if answer.token_count):
            usage = answer.usage
            figures = {"time_to_first_token_seconds": (usage.first_token_ns - job.arrival_ns) / 1e9}
            if answer.token_count > 1:
                seconds = (usage.last_token_ns - usage.first_token_ns) / 1e9
                figures["time_per_token_seconds"] = seconds / (answer.token_count - 1)
            if usage.rounds:
                figures["tokens_per_round"] = 1 + usage.accepted_draft_tokens / usage.rounds
            self._noted.append(figures)

    def add(self, figures: list[Figures]) -> None:
        self._noted += figures

    def take(self) -> list[Figures]:
        return [self._noted.popleft() for _ in range(len(self._noted))]
