"""Keeps the names that earlier releases documented. New code uses the ones on the right."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES: dict[str, tuple[str, dict[str, str]]] = {
    "rounds.board": ("rounds.batch_state", {"Board": "BatchState", "BoardSpec": "BatchConfig"}),
    "rounds.shape": ("rounds.spec", {"Shape": "RoundSpec"}),
    "engine.scheduler": ("engine.scheduling.scheduler", {}),
    "engine.shaping": ("engine.scheduling.round_planner", {"Shaper": "RoundPlanner"}),
    "engine.acceptance": ("engine.sampling.acceptance", {}),
    "serving.baton": ("serving.split.semaphore", {"Baton": "GpuSemaphore"}),
}


def former_name(attribute: str) -> Any:
    """Stands in a class for an attribute that was renamed."""
    return property(lambda self: getattr(self, attribute))


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, module = name.partition(".")
        return ModuleSpec(name, self) if package == "draftline" and module in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        path, renamed = _MODULES[module.__name__.removeprefix("draftline.")]
        names = {name: value for name, value in vars(import_module(f"draftline.{path}")).items() if name[0] != "_"}
        vars(module).update(names, **{old: names[new] for old, new in renamed.items()})


def install() -> None:
    sys.meta_path.append(_MovedModules())
