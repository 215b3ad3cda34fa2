"""The servers that are timed over gRPC, and their cases."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from draftline.errors import SetupError
from draftline.models.checkpoint import locate
from draftline_client import Client
from scripts.benchmarks.checkpoints import write_head_shape, write_shape
from scripts.benchmarks.contenders import Draftline
from scripts.benchmarks.grpc_cases import GrpcCases
from scripts.benchmarks.machine import used_gib
from scripts.benchmarks.method import Figures
from scripts.benchmarks.shapes import LARGE, LLAMA_8B, SMALL

_CASE_NAMES = ("plain", "round", "embeddings", "photo", "pictures", "pictures-32", "scaling")


class GrpcSetup:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        if not options.images:
            raise SetupError("the gRPC cases need --images")
        if unknown := set(options.cases or ()) - set(_CASE_NAMES):
            raise SetupError(f"no gRPC case is named {min(unknown)}; choose from {' '.join(_CASE_NAMES)}")
        self._options = options
        self.on_gpu = torch.cuda.is_available()
        self.models = [{"small": SMALL, "large": LARGE}[name] for name in options.models] if self.on_gpu else [SMALL]
        small = locate(options.small_model).absolute()
        self.folders = {SMALL: small, LARGE: write_shape(scratch / "8b", LLAMA_8B, small)}
        self._head = write_head_shape(scratch / "head", LLAMA_8B, 32768)

    def start(self, model: str, placement: str, python: str | None = None) -> Draftline:
        settings: dict[str, Any] = {"colocate": placement == "colocated", "engine.kv_cache_gib": 4}
        settings["model"] = self.folders[model]
        if model == LARGE:
            settings |= {"draft": self._head, "engine.random_weights": True, "engine.max_batch_size": 32}
        if not self.on_gpu:
            settings["image_size"] = 512
        name = f"grpc-{'large' if model == LARGE else 'small'}-{'other-' if python else ''}{placement}"
        return Draftline(self._options.output / "logs" / f"{name}.log", settings, python, self._options.set)

    def cases(self, model: str, server: Draftline) -> dict[str, Callable[[], Figures]]:
        cases = self._all_cases(model, GrpcCases(Client(server.grpc_address)))
        return {name: case for name, case in cases.items() if name in (self._options.cases or _CASE_NAMES)}

    def _all_cases(self, model: str, timed: GrpcCases) -> dict[str, Callable[[], Figures]]:
        images = self._options.images
        if not self.on_gpu:
            return {
                "plain": partial(timed.plain, [1], 32),
                "pictures": partial(timed.speculation, images, 6, 64),
                "pictures-32": partial(timed.speculation_under_load_in_pairs, images, 16, 30),
            }
        cases: dict[str, Callable[[], Figures]] = {"plain": partial(timed.plain, [1, 32], 256)}
        cases["round"] = timed.round_cost
        if model == LARGE:
            return cases | {"embeddings": timed.embeddings_and_cache}
        return cases | {
            "photo": partial(timed.photo, images),
            "pictures": partial(timed.speculation, images, 20, 256),
            "pictures-32": partial(timed.speculation_under_load, images, 65, 321),
            "scaling": partial(timed.scaling, used_gib),
        }
