"""The periodic line of load and acceptance."""

import logging
import time

from draftline.engine.output import EngineStats

log = logging.getLogger(__name__)


class LoadLog:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._since, self._before = time.monotonic(), EngineStats()

    def note(self, stats: EngineStats, unprepared_requests: int) -> None:
        """Logs once an interval, unless the server was idle throughout."""
        now, before = time.monotonic(), self._before
        if not self._interval or (seconds := now - self._since) < self._interval:
            return
        self._since, self._before = now, stats
        waiting = stats.waiting + unprepared_requests
        prompt, generated = stats.prompt_tokens - before.prompt_tokens, stats.generated_tokens - before.generated_tokens
        if not (stats.running or waiting or prompt or generated):
            return
        drafted = sum(stats.drafted_by_position) - sum(before.drafted_by_position)
        accepted = sum(stats.accepted_by_position) - sum(before.accepted_by_position)
        fields = {
            "running": stats.running,
            "waiting": waiting,
            "kv_cache_used": _share(stats.used_blocks, stats.total_blocks),
            "preemptions": stats.preemptions - before.preemptions,
            "prompt_tokens_per_second": round(prompt / seconds, 1),
            "prefix_cache_hit_rate": _share(stats.cached_prompt_tokens - before.cached_prompt_tokens, prompt),
            "generated_tokens_per_second": round(generated / seconds, 1),
            "draft_length": stats.draft_length,
            "acceptance": _share(accepted, drafted),
        }
        log.info("load", extra={name: value for name, value in fields.items() if value is not None})


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 3) if whole else None
