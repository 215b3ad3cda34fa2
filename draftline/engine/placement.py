"""Where the target and the drafter run. `serving.split` has the other placement."""

from typing import Protocol

import torch

from draftline.config import Settings
from draftline.devices import dtype_on, target_device
from draftline.drafters.assistant import AssistantDrafter
from draftline.drafters.choice import DrafterChoice
from draftline.drafters.heads.head_files import stamp_of, watched_folder
from draftline.drafters.heads.live_head import LiveHead, ReplaceableHead
from draftline.drafters.loading import load_drafter
from draftline.models.decoder import Decoder, context_limit
from draftline.models.language import LanguageCheckpoint
from draftline.models.loading import load_decoder
from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.batch_state import BatchState
from draftline.rounds.stages import Drafter, Target
from draftline.rounds.target import TargetModel


class Placement(Protocol):
    is_colocated: bool
    launch_seconds: float
    """How long a busy host may take over a launch."""
    head: ReplaceableHead | None
    """After `load`, if the drafter is a head in a folder that is watched."""

    def load(
        self, target: LanguageCheckpoint, choice: DrafterChoice, live_vocab: int
    ) -> tuple[Target, Drafter | None]: ...

    def make_state(self, config: BatchConfig, device: torch.device) -> BatchState: ...

    def rest(self) -> None:
        """The loop has nothing to do for now."""

    def of_draft_model(self) -> "Placement":
        """A placement whose target is this one's draft model, on the same weights."""


class Colocated:
    is_colocated, launch_seconds = True, 0.0003

    def __init__(self, settings: Settings, decoder: Decoder | None = None) -> None:
        self._settings, self.decoder = settings, decoder
        self._draft_decoder: Decoder | None = None
        self._head_stamp = stamp_of(watched_folder(settings))
        self.head: ReplaceableHead | None = None

    def load(self, target: LanguageCheckpoint, choice: DrafterChoice, live_vocab: int) -> tuple[Target, Drafter | None]:
        settings, device = self._settings, target_device(self._settings)
        self.decoder = self.decoder or load_decoder(target, live_vocab, device, dtype_on(device, settings))
        model = TargetModel(self.decoder, settings.embeddings.hook)
        if choice.assistant:
            return model, AssistantDrafter(choice.assistant, model, live_vocab, settings.embeddings.hook)
        drafter, self._draft_decoder = load_drafter(settings, choice, target, live_vocab, self.decoder)
        if drafter and choice.head and self._head_stamp:
            self.head = LiveHead(drafter, self._head_stamp, settings, target, live_vocab, self.decoder)
        return model, drafter

    def make_state(self, config: BatchConfig, device: torch.device) -> BatchState:
        return BatchState(config, torch.empty(config.nbytes, dtype=torch.uint8, device=device)).clear()

    def rest(self) -> None:
        pass

    def of_draft_model(self) -> "Colocated":
        return Colocated(draft_model_settings(self._settings), self._draft_decoder)


def draft_model_settings(settings: Settings) -> Settings:
    """Settings for serving the draft model by itself, in the memory that the main pool leaves."""
    device = settings.target_device if settings.draft_device == "auto" else settings.draft_device
    sizes = {"kv_cache_gib": min(settings.engine.kv_cache_gib or 1, 1), "max_batch_size": 16}
    if asked := settings.engine.max_context:
        sizes["max_context"] = min(asked, context_limit(LanguageCheckpoint(settings.draft).config))
    engine = settings.engine.model_copy(update=sizes)
    changes = {"model": settings.draft, "draft": "none", "target_device": device, "engine": engine}
    defaults = Settings()
    unset = {name: getattr(defaults, name) for name in ("quantize", "speculation", "embeddings", "lora")}
    return settings.model_copy(update=changes | unset)
