"""`vision_encoder` and `projector`. For a text-only model they never load torch."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.models.downloads import cached_config
from draftline.serving import bls
from draftline.serving.models.base import CallModel
from draftline.serving.protocol.entries import Entry, Values, as_torch, split_entries, stack_entries


class _VisionModel(CallModel):
    source: str
    """The input that holds the images' slices."""

    def load(self, settings: Settings) -> None:
        config = cached_config(settings.model)
        may_see = config is None or settings.vision.tower or any("vision" in key for key in config)
        if settings.vision.enabled and may_see and not self.replacement:
            _ = self.stage

    @property
    @abstractmethod
    def replacement(self) -> str | None: ...

    @cached_property
    def stage(self) -> Callable[..., Any]:
        return self.load_stage()

    @abstractmethod
    def load_stage(self) -> Callable[..., Any]: ...

    @abstractmethod
    def outputs_of(self, result: Any) -> Values: ...

    def answer(self, inputs: Values) -> Values:
        entries = split_entries(inputs)
        return stack_entries([self._answer_entry(entry, is_padded=len(entries) > 1) for entry in entries])

    def _answer_entry(self, entry: Entry, is_padded: bool) -> Values:
        if self.source not in entry and "image_layout" not in entry:
            return {}
        if self.source not in entry or "image_layout" not in entry:
            raise InvalidRequest(f"{self.source} and image_layout come together, got only one")
        slices, layout = entry[self.source], entry["image_layout"]
        if is_padded:
            layout = layout[layout[:, 0] > 0]
            slices = slices[: int(layout[:, 0].sum())]
            if not len(layout):
                return {}
        if self.replacement:
            inputs = {self.source: slices[None], "image_layout": layout[None]}
            return split_entries(bls.call(self.replacement, inputs, []))[0]
        return self.outputs_of(self.stage(as_torch(slices), as_torch(layout)))


class VisionEncoderModel(_VisionModel):
    source = "pixel_values"

    @property
    def replacement(self) -> str | None:
        return self.settings.vision.encoder_model

    def load_stage(self) -> Callable[..., Any]:
        from draftline.models.vision.encoder import VisionEncoder

        return VisionEncoder(self.settings)

    def outputs_of(self, result: Any) -> Values:
        return {"vision_features": (result if self.settings.server.cuda_pool_mib else result.cpu()).float()}


class ProjectorModel(_VisionModel):
    source = "vision_features"

    @property
    def replacement(self) -> str | None:
        return self.settings.vision.projector_model

    def load_stage(self) -> Callable[..., Any]:
        from draftline.models.vision.projector import Projector

        return Projector(self.settings)

    def outputs_of(self, result: Any) -> Values:
        """On the CPU, where the feature cache and the fuser want them."""
        outputs = {"image_features": result.image_features, "layer_features": result.layer_features}
        return {name: rows.float().cpu() for name, rows in outputs.items() if rows is not None}
