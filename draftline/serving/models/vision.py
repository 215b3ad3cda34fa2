"""`vision_encoder` and `projector`. For a text-only model they never load torch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from typing import TYPE_CHECKING, Any

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.models.files.downloads import cached_config
from draftline.serving.models.base import CallModel, ChannelModel
from draftline.serving.protocol.entries import Entry, Values, split_entries, stack_entries
from draftline.serving.protocol.wire import TritonChannel, read_tensors

if TYPE_CHECKING:
    from draftline.serving.stages.vision import ProjectorStage, TowerStage

_PICTURES_AT_ONCE = 4
_TOWER_INPUTS = frozenset({"pixel_values", "image_layout"})


class VisionEncoderModel(ChannelModel):
    def load(self, settings: Settings) -> None:
        self._threads = ThreadPoolExecutor(_PICTURES_AT_ONCE, "picture")
        if _may_see(settings):
            _ = self._stage

    def accept(self, request: Any, channel: TritonChannel) -> None:
        entries = split_entries(read_tensors(request.inputs()))
        if entries[0].keys() <= _TOWER_INPUTS:  # At once, since Triton takes back a GPU's tensors after `execute`.
            answer = _answer(entries, "pixel_values", lambda *tensors: self._stage.features(*tensors))
            channel.send(answer, is_last=True)
        elif others := sorted(_TOWER_INPUTS & entries[0].keys()):
            raise InvalidRequest(f"send either a picture, or pixel_values and image_layout; got {others[0]} as well")
        else:
            self._threads.submit(copy_context().run, _respond, self._stage, entries, channel)

    def finalize(self) -> None:
        self._threads.shutdown()
        super().finalize()

    @cached_property
    def _stage(self) -> "TowerStage":
        from draftline.serving.stages.vision import TowerStage

        return TowerStage(self.settings)


class ProjectorModel(CallModel):
    def load(self, settings: Settings) -> None:
        if _may_see(settings) and not settings.vision.projector_model:
            _ = self._stage

    def answer(self, inputs: Values) -> Values:
        entries = split_entries(inputs)
        if "raw_vision_features" not in entries[0]:
            return _answer(entries, "vision_features", lambda *tensors: self._stage.rows(*tensors))
        if "vision_features" in entries[0]:
            raise InvalidRequest("send either vision_features or raw_vision_features, got both")
        return _answer(entries, "raw_vision_features", lambda *tensors: self._stage.raw_rows(*tensors))

    @cached_property
    def _stage(self) -> "ProjectorStage":
        from draftline.serving.stages.vision import ProjectorStage

        return ProjectorStage(self.settings)


def _may_see(settings: Settings) -> bool:
    config, vision = cached_config(settings.model), settings.vision
    has_tower = config is None or vision.tower or vision.encoder_model or any("vision" in key for key in config)
    return vision.enabled and bool(has_tower)


def _respond(stage: "TowerStage", entries: list[Entry], channel: TritonChannel) -> None:
    try:
        channel.send(stack_entries([stage.picture_rows(entry) for entry in entries]), is_last=True)
    except Exception as error:
        channel.fail(error)


def _answer(entries: list[Entry], source: str, stage: Callable[[Any, Any], Values]) -> Values:
    """`source` is the input that holds the images' slices."""

    def answer_entry(entry: Entry) -> Values:
        if source not in entry and "image_layout" not in entry:
            return {}
        if source not in entry or "image_layout" not in entry:
            raise InvalidRequest(f"{source} and image_layout come together, got only one")
        slices, layout = entry[source], entry["image_layout"]
        if len(entries) > 1:  # Then they are padded.
            layout = layout[layout[:, 0] > 0]
            slices = slices[: int(layout[:, 0].sum())]
        return stage(slices, layout) if len(layout) else {}

    return stack_entries([answer_entry(entry) for entry in entries])
