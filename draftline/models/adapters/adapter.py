"""Reads an adapter's tensors, and packs them for the kernels. Each must belong to a module that takes it."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import xxhash
from torch.nn import functional

from draftline.errors import SetupError, first_line_of
from draftline.kernels.adapters import RANK_STEP
from draftline.models.adapters.config import CONFIG_FILE, AdapterConfig
from draftline.models.adapters.folders import weights_file
from draftline.models.adapters.projection import Module
from draftline.models.language import LanguageCheckpoint

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True, eq=False)
class Adapter:
    """Never changed once made."""

    weights: torch.Tensor
    places: torch.Tensor
    """[modules, 2]. Both are as in `Adapters`."""
    digest: bytes


class AdapterReader:
    def __init__(
        self, base: LanguageCheckpoint, modules: list[Module], max_rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._base, self._modules, self._max_rank, self._dtype = base, modules, max_rank, dtype
        self._is_for_gpu = device.type == "cuda"
        self._stored_names = [base.naming.stored_name(module.name) for module in modules]
        # What stands before the layers depends on the class that was trained, and on transformers' version.
        words = {"model", "language_model", "text_model", *(base.prefix or "").split(".")}
        self._prefix = re.compile(rf"^(({'|'.join(map(re.escape, words))})\.)*")

    def read(self, folder: Path, name: str) -> Adapter:
        config, tensors = AdapterConfig.read(folder, name), _load(weights_file(folder, name))
        paths, parts, places, size = self._paths(tensors, name), [], [], 0
        for module, stored_name in zip(self._modules, self._stored_names, strict=True):
            if (path := paths.get(stored_name)) is None:
                places.append((0, 0))
                continue
            a, b = self._matrices(tensors, config, path, module, name)
            places.append((size // RANK_STEP, len(a) // RANK_STEP))
            parts += [a.flatten(), b.flatten()]
            size += a.numel() + b.numel()
        weights = torch.cat(parts, out=torch.empty(size, dtype=self._dtype, pin_memory=self._is_for_gpu))
        digest = xxhash.xxh3_128(repr(places).encode())
        digest.update(weights.view(torch.uint8).numpy().data)
        return Adapter(weights, torch.tensor(places), digest.digest())

    def _paths(self, tensors: dict[str, torch.Tensor], name: str) -> dict[str, str]:
        """The adapter's name for each module, by the checkpoint's."""
        paths: dict[str, str] = {}
        known, strays = set(self._stored_names), []
        for key in sorted(tensors):
            path = match[1] if (match := _KEY.fullmatch(key)) else ""
            stored_name = self._prefix.sub("", path)
            if stored_name not in known or paths.setdefault(stored_name, path) != path:
                strays.append(key)
        if strays or not paths:
            listed = ", ".join(strays[:3]) + (f" and {len(strays) - 3} more" if len(strays) > 3 else "")
            kinds = ", ".join(dict.fromkeys(stored.rpartition(".")[2] for stored in self._stored_names))
            raise SetupError(
                f"{name} holds {f'tensors that cannot be applied: {listed}' if strays else 'no tensors'}. Only "
                f"lora_A and lora_B are built, for these modules of this language model's layers: {kinds}"
            )
        return paths

    def _matrices(
        self, tensors: dict[str, torch.Tensor], config: AdapterConfig, path: str, module: Module, name: str
    ) -> list[torch.Tensor]:
        if not config.targets(path):
            raise SetupError(f"{name} holds tensors for {path}, which its {CONFIG_FILE} does not target")
        if (rank := config.rank(path)) > self._max_rank:
            raise SetupError(f"{name} has rank {rank}, above lora.max_rank ({self._max_rank})")
        a, b = (tensors.get(f"base_model.model.{path}.lora_{letter}.weight") for letter in "AB")
        if a is None or b is None:
            raise SetupError(f"{name} lacks lora_{'A' if a is None else 'B'} of {path}")
        own = self._base.naming.part(f"{module.name}.weight", b, self._base.config) if b.ndim == 2 else b
        if a.shape != (rank, module.inputs) or own.shape != (module.outputs, rank):
            raise SetupError(
                f"{name} does not fit {self._base.checkpoint.name}: {path} has A {list(a.shape)} and B "
                f"{list(b.shape)}, but its rank is {rank} and {module.name} is {[module.outputs, module.inputs]}"
            )
        if not all(part.is_floating_point() and part.itemsize > 1 for part in (a, b)):
            raise SetupError(f"{name} has {path} in {a.dtype} and {b.dtype}; quantised adapters are not read")
        padding = -rank % RANK_STEP
        padded = functional.pad(a, (0, 0, 0, padding)), functional.pad(own.float() * config.scale(path), (0, padding))
        matrices = [matrix.to(self._dtype) for matrix in padded]
        if not all(matrix.isfinite().all() for matrix in matrices):
            raise SetupError(f"{name} has values in {path} that are not finite in {self._dtype}")
        return matrices


def _load(file: Path) -> dict[str, torch.Tensor]:
    try:
        data = file.read_bytes()  # Not mapped: the operator may write over the file meanwhile.
        if file.suffix == ".safetensors":
            return safetensors.torch.load(data)
        return {key: value.detach() for key, value in torch.load(io.BytesIO(data), "cpu", weights_only=True).items()}
    except Exception as error:  # Pickle, zip and safetensors errors have no common base.
        raise SetupError(f"cannot read an adapter from {file}: {first_line_of(error)}") from error
