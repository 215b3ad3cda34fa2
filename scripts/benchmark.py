"""Times Draftline, vLLM and transformers in one run. docs/performance.md gives the method.

python -m scripts.benchmark --images PICTURES --vllm-python VLLM_ENV/bin/python --output results
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from draftline.models.checkpoint import locate
from draftline_client import RequestError
from scripts.benchmarks import report
from scripts.benchmarks.checkpoints import write_head_shape, write_shape
from scripts.benchmarks.contenders import Baseline, Contender, Draftline
from scripts.benchmarks.method import Figures, seconds
from scripts.benchmarks.ops import measure_ops
from scripts.benchmarks.shapes import LLAMA_8B, SMOLVLM_500M, bytes_per_token

SMOLVLM, SMALL, LARGE = "HuggingFaceTB/SmolVLM-500M-Instruct", "SmolVLM-500M", "Llama-3-8B shape"


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path, running: ExitStack) -> None:
        self._options, self._scratch, self._running = options, scratch, running
        self._on_gpu = torch.cuda.is_available()
        self._folders = {SMALL: locate(SMOLVLM), LARGE: write_shape(scratch / "8b", LLAMA_8B, locate(SMOLVLM))}
        self.failures = 0
        widening = 1 if self._on_gpu else 2
        self.results: report.Results = {
            "models": {},
            "bytes per token": {SMALL: widening * bytes_per_token(SMOLVLM_500M), LARGE: bytes_per_token(LLAMA_8B)},
        }

    def run(self) -> None:
        models = [{"small": SMALL, "large": LARGE}[name] for name in self._options.models] if self._on_gpu else [SMALL]
        # vLLM compiles for minutes, so all its engines start at once.
        vllm = {model: self._baseline("vllm", model) for model in models if self._options.vllm_python}
        for model in models:
            with ExitStack() as stack:
                servers = {name: stack.enter_context(self._server(model, name)) for name in self._options.placements}
                transformers = self._baseline("transformers", model)
                everyone: list[Contender] = [*servers.values(), transformers, *vllm.values()]
                for contender in everyone:
                    contender.wait_until_idle()
                self._describe_machine()
                for name, server in servers.items():
                    for case in self._cases(model, server):
                        self._record(model, name, case)
            while vllm:  # Those of later models too, to free their memory.
                measured, engine = vllm.popitem()
                self._record(measured, "vLLM", engine.measure)
            self._record(model, "transformers", transformers.measure)
        if self._on_gpu:
            self.results["ops"] = measure_ops()

    def _cases(self, model: str, server: Draftline) -> list[Callable[[], Figures]]:
        served, images = server.served, self._options.images
        if not self._on_gpu:
            return [
                partial(served.plain, [1], 32),
                partial(served.speculation, images, 6, 64),
                partial(served.speculation_under_load_in_pairs, images, 16, 30),
            ]
        cases: list[Callable[[], Figures]] = [partial(served.plain, [1, 32], 256), served.round_cost]
        if model == LARGE:
            return [*cases, served.embeddings_and_cache]
        cases += [partial(served.photo, images), partial(served.speculation, images, 20, 256)]
        return [*cases, partial(served.speculation_under_load, images, 65, 321), partial(served.scaling, _used_gib)]

    def _server(self, model: str, placement: str) -> Draftline:
        settings: dict[str, Any] = {"model": SMOLVLM, "colocate": placement == "colocated", "engine.kv_cache_gib": 4}
        if model == LARGE:
            head = write_head_shape(self._scratch / "head", LLAMA_8B, 32768)
            settings |= {"model": self._folders[LARGE], "draft": head, "engine.random_weights": True}
            settings["engine.max_batch_size"] = 32
        if not self._on_gpu:
            settings["image_size"] = 512
        return Draftline(self._scratch / f"{model}, {placement}", settings)

    def _baseline(self, engine: str, model: str) -> Baseline:
        flags: list[Any] = ["--device", "cuda" if self._on_gpu else "cpu"]
        flags += ["--images", self._options.images] if model == SMALL else []
        python = self._options.vllm_python if engine == "vllm" else None
        baseline = Baseline(engine, self._folders[model], self._scratch / f"{model}, {engine}", python, *flags)
        return self._running.enter_context(baseline)

    def _record(self, model: str, engine: str, case: Callable[[], Figures]) -> None:
        try:
            figures = case()
        except (RuntimeError, RequestError) as error:  # The other cases are still worth their minutes.
            print(f"{model}, {engine}: FAILED: {error}", flush=True)
            self.failures += 1
            return
        print(f"{model}, {engine}: {json.dumps(figures)}", flush=True)
        self.results["models"].setdefault(model, {}).setdefault(engine, {}).update(figures)
        self.save()

    def _describe_machine(self) -> None:
        if "machine" not in self.results:
            name = torch.cuda.get_device_name() if self._on_gpu else f"{os.cpu_count()} CPU cores"
            bandwidth = self.results["bandwidth"] = _copy_bandwidth("cuda" if self._on_gpu else "cpu")
            self.results["machine"] = f"{name}, torch {torch.__version__}; a copy moves {bandwidth / 1e9:,.0f} GB/s."

    def save(self) -> None:
        (self._options.output / "results.json").write_text(json.dumps(self.results, indent=1) + "\n")


def _copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written, per second."""
    source, destination = torch.rand(2, 2**28, device=device)

    def copy() -> None:
        for _ in range(10):
            destination.copy_(source)
        destination[0].item()

    return 20 * source.nbytes / statistics.median(seconds(copy) for _ in range(5))


def _used_gib() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=lambda path: Path(path).absolute(), required=True, help="a folder of pictures")
    parser.add_argument("--output", type=Path, required=True, help="folder for results.json, results.md and speed.png")
    parser.add_argument("--vllm-python", help="the Python of an environment with vLLM; without it vLLM is left out")
    parser.add_argument("--models", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--placements", nargs="+", choices=["colocated", "split"], default=["colocated", "split"])
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="draftline-benchmark-") as scratch, ExitStack() as running:
        benchmark = Benchmark(options, Path(scratch), running)
        benchmark.run()
    benchmark.save()
    tables = report.tables(benchmark.results)
    (options.output / "results.md").write_text(tables)
    report.plot(benchmark.results, options.output / "speed.png")
    print(tables)
    if benchmark.failures:
        raise SystemExit(f"{benchmark.failures} cases failed")


if __name__ == "__main__":
    main()
