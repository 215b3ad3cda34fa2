"""The results of `draftline bench`, as a table and as a plot."""

from collections.abc import Callable, Sequence
from math import nan
from pathlib import Path

from draftline.bench.measures import PERCENTILES, Figures
from draftline.bench.sweep import Result

_COLUMNS = "{:>7} {:>6} {:>8}  {:>26}  {:>26}  {:>9} {:>12} {:>6}"
_NAMES = " ".join(f"{name:>8}" for name in PERCENTILES)
HEADER = "\n".join(
    [
        _COLUMNS.format("", "", "", "first token, ms", "per token, ms", "", "", "").rstrip(),
        _COLUMNS.format("clients", "drafts", "requests", _NAMES, _NAMES, "tok/s", "tokens/round", "gain"),
    ]
)
_PANELS: dict[str, Callable[[Result], float]] = {
    "tok/s": lambda result: result.tokens_per_second,
    "Gain over plain decoding": lambda result: result.gain,
    "Tokens per round": lambda result: result.tokens_per_round,
}
_LATENCY_PANELS: dict[str, Callable[[Result], Figures]] = {
    "First token, ms": lambda result: result.first_token_ms,
    "Per token, ms": lambda result: result.per_token_ms,
}


def table_row(result: Result) -> str:
    first, per_token = (
        " ".join(f"{times[name]:>8.{digits}f}" if times else f"{'-':>8}" for name in PERCENTILES)
        for times, digits in ((result.first_token_ms, 1), (result.per_token_ms, 2))
    )
    speeds = f"{result.tokens_per_second:.1f}", f"{result.tokens_per_round:.2f}", f"{result.gain:.2f}x"
    return _COLUMNS.format(result.clients, result.drafts, result.requests, first, per_token, *speeds)


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 7), layout="constrained")
    axes = figure.subplot_mosaic(
        [[title for title in _PANELS for _ in range(2)], [title for title in _LATENCY_PANELS for _ in range(3)]]
    )
    for drafts in dict.fromkeys(result.drafts for result in results):
        own = [result for result in results if result.drafts == drafts]
        clients, label = [result.clients for result in own], f"{drafts} drafts" if drafts else "plain"
        for title, value in _PANELS.items():
            axes[title].plot(clients, list(map(value, own)), "o-", label=label)
        for title, times in _LATENCY_PANELS.items():
            median, worst = ([times(result).get(name, nan) for result in own] for name in ("p50", "p99"))
            axes[title].plot(clients, median, "o-")
            axes[title].fill_between(clients, median, worst, alpha=0.15)
    for title, axis in axes.items():
        axis.set(title=f"{title} (p50, shaded to p99)" if title in _LATENCY_PANELS else title, xlabel="Clients")
        axis.set_xscale("log", base=2)
        axis.set_xticks(clients, map(str, clients))
        axis.set_ylim(0, 1.05 * axis.get_ylim()[1])
    axes["tok/s"].legend()
    figure.savefig(path, dpi=110)
