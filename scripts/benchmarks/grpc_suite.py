"""Times Draftline over gRPC, beside vLLM's offline class and transformers."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from draftline_client import RequestError
from scripts.benchmarks import report
from scripts.benchmarks.contenders import Baseline, Running, side_by_side
from scripts.benchmarks.grpc_setup import GrpcSetup
from scripts.benchmarks.machine import copy_bandwidth, machine_name
from scripts.benchmarks.method import Figures
from scripts.benchmarks.ops import measure_ops
from scripts.benchmarks.shapes import LARGE, LLAMA_8B, SMALL, SMOLVLM_500M, bytes_per_token


class GrpcSuite:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch, self._setup = options, scratch, GrpcSetup(options, scratch)
        self._failures: list[str] = []
        widening = 1 if self._setup.on_gpu else 2
        self.results: report.Results = {
            "models": {},
            "bytes per token": {SMALL: widening * bytes_per_token(SMOLVLM_500M), LARGE: bytes_per_token(LLAMA_8B)},
        }

    def run(self) -> list[str]:
        """Returns the failures."""
        options, models = self._options, self._setup.models
        with side_by_side() as baselines:
            # vLLM compiles for minutes, so all its engines start at once.
            vllm = {model: baselines.add(self._baseline("vllm", model)) for model in models if options.vllm_python}
            for model in models:
                transformers = None if options.no_transformers else baselines.add(self._baseline("transformers", model))
                self._time_draftline(model, baselines)
                while vllm:  # Those of later models too, to free their memory.
                    measured, engine = vllm.popitem()
                    self._record(measured, "vLLM", engine.measure)
                if transformers:
                    self._record(model, "transformers", transformers.measure)
        if self._setup.on_gpu:
            self.results["ops"] = measure_ops()
        self._save()
        (options.output / "results.md").write_text(tables := report.tables(self.results))
        report.plot(self.results, options.output / "speed.png")
        print(tables)
        return self._failures

    def _time_draftline(self, model: str, baselines: Running) -> None:
        with side_by_side() as running:
            servers = {name: running.add(self._setup.start(model, name)) for name in self._options.placements}
            for starting in (running, baselines):
                starting.wait_until_idle(self._options.start_seconds)
            self._describe_machine()
            for name, server in servers.items():
                for case in self._setup.cases(model, server).values():
                    self._record(model, name, case)

    def _baseline(self, engine: str, model: str) -> Baseline:
        flags: list[Any] = ["--device", "cuda" if self._setup.on_gpu else "cpu"]
        flags += ["--images", self._options.images] if model == SMALL else []
        python = self._options.vllm_python if engine == "vllm" else None
        return Baseline(engine, self._setup.folders[model], self._scratch / f"{model}, {engine}", python, *flags)

    def _record(self, model: str, engine: str, case: Callable[[], Figures]) -> None:
        try:
            figures = case()
        except (RuntimeError, RequestError) as error:  # The other cases are still worth their minutes.
            self._failures.append(f"{model}, {engine}: {error}")
            print(f"FAILED: {self._failures[-1]}", flush=True)
            return
        print(f"{model}, {engine}: {json.dumps(figures)}", flush=True)
        self.results["models"].setdefault(model, {}).setdefault(engine, {}).update(figures)
        self._save()

    def _describe_machine(self) -> None:
        if "machine" not in self.results:
            bandwidth = self.results["bandwidth"] = copy_bandwidth()
            self.results["machine"] = f"{machine_name()}; a copy moves {bandwidth / 1e9:,.0f} GB/s."

    def _save(self) -> None:
        (self._options.output / "results.json").write_text(json.dumps(self.results, indent=1) + "\n")
