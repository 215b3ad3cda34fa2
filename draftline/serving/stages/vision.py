"""What `vision_encoder` and `projector` compute, with their own parts or through the models that replace them."""

import numpy as np
import torch

from draftline.config import Settings
from draftline.devices import dtype_on, target_device
from draftline.errors import InvalidRequest
from draftline.models.vision.encoder import VisionEncoder
from draftline.models.vision.projector import Projected, Projector
from draftline.prompts.checks import InputChecks
from draftline.prompts.inputs import PromptInput
from draftline.prompts.pictures import PictureEncoder
from draftline.serving import bls
from draftline.serving.protocol.entries import Entry, Value, Values, as_torch, split_entries
from draftline.serving.protocol.raw_tensors import from_raw, rows_from_raw, rows_to_raw, to_raw


class ProjectorStage:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._projector = settings, Projector(settings)
        self._dtype = dtype_on(target_device(settings), settings)

    def rows(self, features: Value, layout: Value) -> Values:
        """On the CPU, where the fuser wants them."""
        projected = self._project(as_torch(features), as_torch(layout))
        outputs = {"image_features": projected.image_features, "layer_features": projected.layer_features}
        return {name: rows.float().cpu() for name, rows in outputs.items() if rows is not None}

    def raw_rows(self, features: Value, layout: Value) -> Values:
        projected = self._project(from_raw(features, "raw_vision_features", self._dtype), as_torch(layout))
        return {"raw_image_rows": rows_to_raw(projected.image_features, projected.layer_features, self._dtype).cpu()}

    def _project(self, features: torch.Tensor, layout: torch.Tensor) -> Projected:
        if self._settings.vision.projector_model:
            return _project_elsewhere(features, layout, self._settings)
        return self._projector(features, layout)


class TowerStage:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._tower = settings, VisionEncoder(settings)
        self._checks = InputChecks(settings)
        # The call takes longer than the projection. A user's own projector may not bear a second copy.
        is_the_models_own = not (settings.vision.projector or settings.vision.projector_model)
        project = Projector(settings) if settings.colocate and is_the_models_own else self._project
        self._pictures = PictureEncoder(settings, self._encode, project)

    def features(self, pixels: Value, layout: Value) -> Values:
        features = self._pictures.encode_images(as_torch(pixels), as_torch(layout))
        return {"vision_features": _to_send(features, self._settings).float()}

    def picture_rows(self, entry: Entry) -> Values:
        given = PromptInput(
            images=list(entry.get("image", ())),
            image_pixels=entry.tensor("image_bytes_input"),
            pixel_values=entry.tensor("image_input"),
        )
        if (count := sum(len(value) for name, value in entry.items() if name != "image_number")) != 1:
            raise InvalidRequest(f"send one picture, as image, image_bytes_input or image_input; got {count}")
        self._checks.pictures(given)
        layout, features = self._pictures(given.pictures[0], entry.scalar("image_number") or 1)
        return {"raw_image_rows": to_raw(features, self._checks.dtype), "image_layout": np.array([layout], np.int32)}

    def _encode(self, pixels: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
        if not (replacement := self._settings.vision.encoder_model):
            return self._tower(pixels, layout)
        inputs = {"pixel_values": _to_send(pixels, self._settings).float(), "image_layout": layout}
        return as_torch(_call(replacement, inputs, ["vision_features"])["vision_features"])

    def _project(self, features: torch.Tensor, layout: torch.Tensor) -> Projected:
        if self._settings.vision.projector_model:
            return _project_elsewhere(features, layout, self._settings)
        dtype = self._checks.dtype
        inputs = {"raw_vision_features": to_raw(_to_send(features, self._settings), dtype), "image_layout": layout}
        rows = _call("projector", inputs, ["raw_image_rows"])["raw_image_rows"]
        return Projected(*rows_from_raw(rows, "raw_image_rows", dtype))


def _project_elsewhere(features: torch.Tensor, layout: torch.Tensor, settings: Settings) -> Projected:
    assert settings.vision.projector_model
    inputs = {"vision_features": _to_send(features, settings).float(), "image_layout": layout}
    # No names ask for all outputs, since a replacement need not declare `layer_features`.
    entry = _call(settings.vision.projector_model, inputs, [])
    return Projected(as_torch(entry["image_features"]), entry.tensor("layer_features"))


def _to_send(slices: torch.Tensor, settings: Settings) -> torch.Tensor:
    return slices if settings.server.cuda_pool_mib else slices.cpu()


def _call(model: str, inputs: Values, outputs: list[str]) -> Entry:
    return split_entries(bls.call(model, {name: value[None] for name, value in inputs.items()}, outputs))[0]
