"""Where a server answers, whoever started it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from http.client import HTTPException
from urllib.request import ProxyHandler, build_opener

from scripts.benchmarks.method import Figures

_SAMPLE = re.compile(r"^([\w:]+)(?:\{.*\})? (\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Endpoint:
    url: str
    metrics_url: str | None = None
    """Unset is `/metrics` beside the API, as in vLLM."""

    def is_healthy(self) -> bool:
        return _get(f"{self.url}/health") is not None

    def metrics(self) -> Figures:
        """Summed over their labels; none if the server gives none."""
        sums: Figures = defaultdict(float)
        for name, value in _SAMPLE.findall(_get(self.metrics_url or f"{self.url}/metrics") or ""):
            sums[name] += float(value)
        return dict(sums)


def _get(url: str) -> str | None:
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=5) as response:  # The load uses no proxy either.
            return str(response.read().decode())
    except (OSError, HTTPException):
        return None
