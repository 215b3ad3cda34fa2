"""Overwrites a running head's weights with another's. They keep their addresses, so CUDA graphs stay valid.

It knows nothing of a head's design: the new drafter is loaded as at start, and its tensors are paired with the
running one's by where they hang in the two.
"""

from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch

from draftline.config import Settings
from draftline.drafters.choice import choose_drafter
from draftline.drafters.loading import load_drafter
from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder
from draftline.models.language import LanguageCheckpoint
from draftline.rounds.graphs import undisturbed
from draftline.rounds.stages import Drafter


class ReplaceableHead(Protocol):
    def first_stamp(self) -> str:
        """Of its folder, from before it was loaded."""

    def replace(self, folder: str) -> str | None:
        """Between two launches. Returns why not, and then has changed nothing."""


class LiveHead:
    def __init__(
        self,
        drafter: Drafter,
        stamp: str,
        settings: Settings,
        target: LanguageCheckpoint,
        live_vocab: int,
        beside: Decoder | None,
    ) -> None:
        """`drafter` is not attached yet, so all its tensors are weights. The rest is as for `load_drafter`."""
        self._stamp, self._settings, self._target, self._live_vocab = stamp, settings, target, live_vocab
        self._beside = beside
        self._borrowed = {_address(tensor) for _, tensor in _tensors_under(beside, "", set())}
        self._weights = self._own_weights(drafter)
        for tensor in self._weights.values():
            if tensor.is_cpu and not tensor.is_mkldnn:  # It may be a mapping of the file that will be overwritten.
                tensor.data = tensor.clone()

    def first_stamp(self) -> str:
        return self._stamp

    def replace(self, folder: str) -> str | None:
        problem = None
        try:
            weights = self._load(folder)
        except Exception as error:  # Whatever a file holds, and if memory runs out, the server goes on.
            problem = str(error) or repr(error)
        else:
            for path, tensor in self._weights.items():
                tensor.copy_(weights.pop(path))  # On a GPU it waits its turn behind the rounds in flight.
        with undisturbed():
            torch.cuda.empty_cache()
        return problem

    def _load(self, folder: str) -> dict[str, torch.Tensor]:
        settings = self._settings.model_copy(update={"draft": folder})
        choice = choose_drafter(settings, self._target)
        weights = self._own_weights(load_drafter(settings, choice, self._target, self._live_vocab, self._beside)[0])
        ours, theirs = (
            {(path, tensor.shape, tensor.dtype) for path, tensor in each.items()} for each in (self._weights, weights)
        )
        if differing := ours ^ theirs:
            place = min(path for path, *_ in differing)
            raise SetupError(f"once loaded it differs from the running head at {place}, and so needs a restart")
        return weights

    def _own_weights(self, drafter: Drafter | None) -> dict[str, torch.Tensor]:
        """Never the target's, such as an embedding table that the head shares."""
        found = _tensors_under(drafter, "drafter", set())
        return {path: tensor for path, tensor in found if _address(tensor) not in self._borrowed}


def _address(tensor: torch.Tensor) -> int:
    return id(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()


def _tensors_under(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield path, value
    for name, part in _parts(value).items():
        yield from _tensors_under(part, f"{path}.{name}", seen)


def _parts(value: Any) -> dict[Any, Any]:
    match value:
        case Checkpoint() | LanguageCheckpoint():
            return {}
        case dict():
            return value
        case list() | tuple():
            return dict(enumerate(value))
        case MethodType():
            return {"self": value.__self__}
        case FunctionType():
            return dict(enumerate(cell.cell_contents for cell in value.__closure__ or ()))
        case partial():
            return {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    return getattr(value, "__dict__", {}) if type(value).__module__.startswith("draftline.") else {}
