"""Times this Draftline and another environment's over gRPC, case by case in turn."""

import argparse
import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from draftline_client import RequestError
from scripts.benchmarks.contenders import side_by_side
from scripts.benchmarks.grpc_setup import GrpcSetup
from scripts.benchmarks.machine import machine_name
from scripts.benchmarks.method import Figures
from scripts.benchmarks.report import Results, markdown, speed_ratio

TOLERANCE = 0.03
Runs = dict[str, dict[str, list[float]]]
"""By figure, then by side: `this` or `other`."""


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._setup = options, GrpcSetup(options, scratch)
        self.results: Results = {"machine": machine_name(), "servers": {}, "failures": []}

    def run(self) -> list[str]:
        """Returns the failures. A slower figure is a result, not one of them."""
        for placement in self._options.placements:  # Four servers of the large model would not fit.
            self._run_placement(placement)
        print(self._tables())
        return list(self.results["failures"])

    def _run_placement(self, placement: str) -> None:
        setup, pythons = self._setup, {"this": None, "other": self._options.other_python}
        with side_by_side() as running:
            servers = {
                model: {side: running.add(setup.start(model, placement, python)) for side, python in pythons.items()}
                for model in setup.models
            }
            running.wait_until_idle(self._options.start_seconds)
            for model, sides in servers.items():
                if not all(server.is_ready() for server in sides.values()):
                    self.results["failures"].append(f"{model}, {placement}: a server did not start")
                    continue
                cases = {side: setup.cases(model, server) for side, server in sides.items()}
                for name in cases["this"]:
                    self._record(f"{model}, {placement}", name, {side: cases[side][name] for side in sides})

    def _record(self, title: str, name: str, sides: Mapping[str, Callable[[], Figures]]) -> None:
        try:
            runs = time_in_turn(sides, self._options.repeats or 3)
        except (RuntimeError, RequestError) as error:  # The other cases are still worth their minutes.
            self.results["failures"].append(failure := f"{title}, {name}: {error}")
            print(f"FAILED: {failure}", flush=True)
        else:
            self.results["servers"].setdefault(title, {}).update(runs)
            print(f"{title}, {name}: {json.dumps({figure: _change(figure, runs) for figure in runs})}", flush=True)
        (self._options.output / "comparison.json").write_text(json.dumps(self.results, indent=1) + "\n")
        (self._options.output / "comparison.md").write_text(self._tables())

    def _tables(self) -> str:
        parts = [f"{self.results['machine']}."]
        for title, runs in self.results["servers"].items():
            rows = [
                [figure, *_medians(sides), _change(figure, runs), len(sides["this"])] for figure, sides in runs.items()
            ]
            parts += [f"### {title}", markdown(["Case", "This", "Other", "This is faster by", "Runs"], rows)]
        return "\n\n".join([*parts, *(f"FAILED: {failure}" for failure in self.results["failures"])]) + "\n"


def time_in_turn(sides: Mapping[str, Callable[[], Figures]], most_repeats: int) -> Runs:
    """Once each; and if this side then seems slower, `most_repeats` times each, in alternating order."""
    runs: Runs = {}
    for repeat in range(most_repeats):
        for side in list(sides)[:: -1 if repeat % 2 else 1]:
            for figure, value in sides[side]().items():
                runs.setdefault(figure, {}).setdefault(side, []).append(float(value))
        if repeat == 0 and not any(_is_slower(figure, runs) for figure in runs):
            break
    return runs


def _medians(sides: dict[str, list[float]]) -> tuple[float, float]:
    return statistics.median(sides["this"]), statistics.median(sides["other"])


def _is_slower(figure: str, runs: Runs) -> bool:
    return (speed_ratio(figure, *_medians(runs[figure])) or 1) < 1 - TOLERANCE


def _change(figure: str, runs: Runs) -> str | None:
    ratio = speed_ratio(figure, *_medians(runs[figure]))
    return None if ratio is None else f"{ratio - 1:+.1%}{' (slower)' if _is_slower(figure, runs) else ''}"
