"""Finds a request's adapter, and keeps the latest in host memory. A changed file is read again."""

import logging
import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from draftline.config import Settings
from draftline.devices import dtype_on, target_device
from draftline.errors import InvalidRequest, SetupError
from draftline.file_stamps import stamp_files
from draftline.kernels.adapters import RANK_STEP
from draftline.models.adapters.adapter import Adapter, AdapterReader
from draftline.models.adapters.config import CONFIG_FILE, AdapterConfig
from draftline.models.adapters.folders import WEIGHT_FILES, adapter_folder, adapter_names
from draftline.models.adapters.projection import Module
from draftline.models.checkpoint import locate_adapter
from draftline.models.language import LanguageCheckpoint
from draftline.rounds.batch_config import BatchConfig

log = logging.getLogger(__name__)


def check_adapter_settings(settings: Settings, base: LanguageCheckpoint, own_adapter: Path | None) -> None:
    """What needs no weights. `own_adapter` is the folder of the one that `model` names."""
    folder = settings.lora.adapter_dir
    if folder and not Path(folder).is_dir():
        raise SetupError(f"lora.adapter_dir must be a folder, got {folder}")
    if (folder or own_adapter) and not base.is_native:
        raise SetupError(
            f"adapters are not built for model type {base.config.model_type!r}, which runs through transformers' "
            "forward; merge the adapter with peft's merge_and_unload(), and serve the result"
        )


class AdapterStore:
    """Thread-safe."""

    def __init__(self, settings: Settings, base: LanguageCheckpoint, modules: list[Module]) -> None:
        self._settings, self._modules = settings.lora, modules
        own, device = locate_adapter(settings.model), target_device(settings)
        ranks = [settings.lora.max_rank] if settings.lora.adapter_dir else []
        self._max_rank = max([*ranks, AdapterConfig.read(own, settings.model).highest_rank if own else 0])
        self._reader = AdapterReader(base, modules, self._max_rank, device, dtype_on(device, settings))
        self._default = self._reader.read(own, settings.model) if own else None
        self._kept: dict[str, tuple[str, Future[Adapter]]] = {}
        self._lock = threading.Lock()
        if own:
            log.info("adapter of requests that name none: %s", own)

    @property
    def kinds_of_round(self) -> list[bool]:
        """The values that `RoundSpec.adapted` can take."""
        return [True] if self._default else [True, False] if self._settings.adapter_dir else [False]

    def with_room(self, config: BatchConfig) -> BatchConfig:
        if not self._max_rank:
            return config
        return replace(
            config,
            max_adapters=min(self._settings.max_adapters, config.max_batch_size) if self._settings.adapter_dir else 1,
            adapter_modules=len(self._modules),
            adapter_width=sum(module.inputs + module.outputs for module in self._modules),
            adapter_rank_steps=-(-self._max_rank // RANK_STEP),
        )

    def get(self, name: str) -> Adapter | None:
        """Waits while it is read. Other adapters' requests do not."""
        if not name:
            return self._default
        folder = self._folder(name)
        version, reading = stamp_files(*(folder / file for file in (CONFIG_FILE, *WEIGHT_FILES))), Future[Adapter]()
        with self._lock:
            kept = self._kept.pop(name, None)
            _, adapter = self._kept[name] = kept if kept and kept[0] == version else (version, reading)
            if len(self._kept) > self._settings.max_host_adapters:
                del self._kept[next(iter(self._kept))]
        if adapter is reading:
            try:
                reading.set_result(self._reader.read(folder, f"lora {name!r}"))
            except Exception as error:
                reading.set_exception(error)
                with self._lock:  # The cause may pass.
                    self._kept.pop(name, None)
        try:
            return adapter.result()
        except SetupError as error:
            raise InvalidRequest(str(error).replace(f"{folder}/", f"{name}/")) from error

    def _folder(self, name: str) -> Path:
        if not (parent := self._settings.adapter_dir):
            raise InvalidRequest(f"lora {name!r:.80} came, but this model has no lora.adapter_dir")
        if not (folder := adapter_folder(parent, name)):
            raise InvalidRequest(f"lora must be one of {adapter_names(parent)[:20]}, got {name!r:.80}")
        return folder
