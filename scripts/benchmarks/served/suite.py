"""Starts the servers wave by wave, runs the served cases on them and keeps the results."""

import argparse
import json
import math
import os
import time
from collections import Counter
from pathlib import Path

import torch

from draftline.bench.datasets import load_conversations
from draftline.errors import SetupError
from draftline.models.checkpoint import locate
from draftline.training.data.sources import find_images
from scripts.benchmarks.adapters import write_adapters
from scripts.benchmarks.checkpoints import write_language_model, write_shape
from scripts.benchmarks.contenders import Draftline, VllmServer, side_by_side
from scripts.benchmarks.machine import machine_name, used_gib
from scripts.benchmarks.report import Results
from scripts.benchmarks.served.cases import CASES, Case
from scripts.benchmarks.served.endpoint import Endpoint
from scripts.benchmarks.served.groups import CONTEXT, GROUPS, plan_waves, text_config
from scripts.benchmarks.served.tables import tables
from scripts.benchmarks.served.timing import Effort, Outcome, Timing
from scripts.benchmarks.served.workload import Material
from scripts.benchmarks.shapes import LARGE, LLAMA_8B

VLLM, OTHER = "vLLM", "other "
_SPARE_GIB = 6
"""For peaks while servers start, and for the headroom that Draftline leaves when it sizes its pool."""


class ServedSuite:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._cases = _chosen_cases(options)
        self._effort = Effort(options.repeats or 5, options.case_seconds, options.patience)
        # vLLM's compile cache is keyed by the model's path, so both stay where a later run finds them.
        self._cache = Path(os.environ.get("DRAFTLINE_CACHE") or "~/.cache/draftline").expanduser() / "benchmark"
        groups = dict.fromkeys(case.group for case in self._cases)
        self._folders = {GROUPS[group].model: self._folder(GROUPS[group].model) for group in groups}
        self._materials = {model: self._material(model) for model in self._folders}
        self._answers: dict[tuple[str, str], list[str]] = {}
        self._to_start = {group: self._servers_to_start(group) for group in groups}
        self.results: Results = {
            "machine": machine_name(),
            "seed": options.seed,
            "shrink": options.shrink,
            "groups": {},
            "failures": [],
        }

    def run(self) -> list[str]:
        """Returns the failures."""
        counts = {group: len(names) for group, names in self._to_start.items()}
        if not (any(counts.values()) or self._options.url):
            raise SetupError("there is no server to time; give --placements, --vllm-python or --url")
        if self._options.one_at_a_time:
            waves = [{group: [name]} for group, names in self._to_start.items() for name in names]
        else:
            planned = plan_waves(counts, self._options.gpu_gib or _room_gib())
            waves = [{group: self._to_start[group] for group in wave} for wave in planned]
        for wave in waves:
            self._run_wave(wave)
        print(tables(self.results))
        return list(self.results["failures"])

    def _run_wave(self, wave: dict[str, list[str]]) -> None:
        """The servers to start, by group."""
        with side_by_side() as running:
            started, vllm_caches = time.monotonic(), Counter[str]()
            servers = {
                (group, name): running.add(self._start(group, name, vllm_caches))
                for group, names in wave.items()
                for name in names
            }
            running.wait_until_idle(self._options.start_seconds)  # A server that starts would disturb the timing.
            print(f"{', '.join(wave)}: started in {time.monotonic() - started:.0f} s", flush=True)
            for group in wave:
                own = {name: server for (its_group, name), server in servers.items() if its_group == group}
                self._run_group(group, self._ready_endpoints(group, own))

    def _ready_endpoints(self, group: str, started: dict[str, Draftline | VllmServer]) -> dict[str, Endpoint]:
        ready = {name: server.endpoint for name, server in started.items() if server.is_ready()}
        given = self._given(group)
        ready |= {name: endpoint for name, endpoint in given.items() if endpoint.is_healthy()}
        for name in (started.keys() | given.keys()) - ready.keys():
            self._fail(f"{GROUPS[group].title}, {name}: the server is not ready")
        return ready

    def _run_group(self, group: str, servers: dict[str, Endpoint]) -> None:
        given = self._options.large_model
        title = GROUPS[group].title.replace(LARGE, given.stem) if given else GROUPS[group].title
        record = self.results["groups"].setdefault(title, {"cases": {}})
        for case in (case for case in self._cases if case.group == group):
            taking_part = {name: server for name, server in servers.items() if case.is_for_vllm or name != VLLM}
            timing = Timing(case, taking_part, self._materials[GROUPS[group].model], self._effort)
            for name, outcome in timing.run(self._options.seed).items():
                self._compare_answers(case, name, outcome)
                figures = outcome.figures()
                print(
                    f"{case.name}, {name}: {json.dumps({key: round(figures[key], 3) for key in figures})}", flush=True
                )
                record["cases"].setdefault(case.name, {})[name] = {
                    "figures": figures,
                    "runs": outcome.runs,
                    "load's CPU share": outcome.cpu_share,
                    "error": outcome.error,
                }
                if outcome.error:
                    self._fail(f"{case.name}, {name}: {outcome.error}")
            self._save()
        # Draftline takes a smaller pool than it is told to if memory is short.
        blocks = {name: server.metrics().get("draftline_kv_cache_blocks") for name, server in servers.items()}
        record.setdefault("KV cache blocks", {}).update({name: count for name, count in blocks.items() if count})
        record["GPU memory in use, GiB"] = used_gib() if torch.cuda.is_available() else None
        self._save()

    def _compare_answers(self, case: Case, name: str, outcome: Outcome) -> None:
        self._answers[case.name, name] = outcome.answers
        if outcome.answers and (expected := self._answers.get((case.same_requests_as or "", name))):
            changed = sum(ours != theirs for ours, theirs in zip(outcome.answers, expected, strict=True))
            outcome.derived[f"Answers that differ from the full pool's, of {len(expected)}"] = changed
            if changed and name != VLLM:  # Which makes no such promise.
                outcome.error = f"{changed} answers differ from those of {case.same_requests_as}"

    def _servers_to_start(self, group: str) -> list[str]:
        options = self._options
        placements = options.placements
        if GROUPS[group].model == "large" and "colocated" in placements:
            placements = ["colocated"]  # Two pools and vLLM's would not fit.
        names = [*placements, *(OTHER + name for name in placements if options.other_python)]
        if options.vllm_python and any(case.is_for_vllm for case in self._cases if case.group == group):
            names.append(VLLM)
        return [name for name in names if name not in self._given(group)]

    def _given(self, group: str) -> dict[str, Endpoint]:
        return {name: endpoint for its_group, name, endpoint in self._options.url if its_group == group}

    def _start(self, group: str, name: str, vllm_caches: Counter[str]) -> Draftline | VllmServer:
        options, model = self._options, GROUPS[group].model
        folder, log = self._folders[model], options.output / "logs" / f"{group}-{name.replace(' ', '-')}.log"
        if name == VLLM:
            vllm_caches[model] += 1  # Servers that start together cannot share one; later waves can.
            cache = self._cache / f"vllm-{model}-{vllm_caches[model]}"
            return VllmServer(log, options.vllm_python, [*GROUPS[group].vllm_flags(folder), *options.vllm_flag], cache)
        settings = GROUPS[group].draftline_settings(folder) | {"colocate": name.endswith("colocated")}
        if GROUPS[group].has_adapters:
            settings["lora.adapter_dir"] = write_adapters(self._cache.absolute() / "adapters", text_config(folder))
        python = options.other_python if name.startswith(OTHER) else None
        return Draftline(log, settings, python, options.set, with_gateway=True)

    def _folder(self, model: str) -> Path:
        given: Path | None = self._options.large_model
        if model == "large" and given and given.is_dir():
            return given
        small, cache = locate(self._options.small_model).absolute(), self._cache.absolute()
        if model == "small":
            return small
        if given:
            return write_language_model(cache / "shapes" / given.stem, given, small)
        return write_shape(cache / "llama-3-8b", LLAMA_8B | {"max_position_embeddings": CONTEXT}, small)

    def _material(self, model: str) -> Material:
        options, config = self._options, text_config(self._folders[model])
        sizes = config["vocab_size"], config["hidden_size"]
        if model == "large":
            return Material(*sizes, shrink=options.shrink)
        if not (options.prompts and options.images):
            raise SetupError("the small model's cases need --prompts and --images")
        questions = [conversation.turns[0] for conversation in load_conversations([options.prompts], None, None)]
        return Material(*sizes, questions, find_images([options.images]), options.shrink)

    def _fail(self, failure: str) -> None:
        print(f"FAILED: {failure}", flush=True)
        self.results["failures"].append(failure)

    def _save(self) -> None:
        (self._options.output / "served.json").write_text(json.dumps(self.results, indent=1) + "\n")
        (self._options.output / "served.md").write_text(tables(self.results))


def _chosen_cases(options: argparse.Namespace) -> list[Case]:
    names = options.cases or [case.name for case in CASES if case.is_default]
    if unknown := set(names) - {case.name for case in CASES}:
        raise SetupError(f"no served case is named {min(unknown)}; choose from {' '.join(c.name for c in CASES)}")
    return [case for case in CASES if case.name in names and GROUPS[case.group].model in options.models]


def _room_gib() -> float:
    return torch.cuda.mem_get_info()[0] / 2**30 - _SPARE_GIB if torch.cuda.is_available() else math.inf
