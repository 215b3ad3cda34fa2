"""What `vision_encoder` and `projector` compute, with their own parts or through the models that replace them."""

import numpy as np
import torch

from draftline.config import Settings
from draftline.devices import target_device
from draftline.errors import InvalidRequest
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.encoder import VisionEncoder
from draftline.models.vision.projector import Projected, Projector
from draftline.prompts.checks import InputChecks
from draftline.prompts.inputs import PromptInput
from draftline.prompts.pictures import PictureEncoder
from draftline.serving import bls
from draftline.serving.protocol.entries import Entry, Value, Values, as_torch, split_entries


class ProjectorStage:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._projector = settings, Projector(settings)

    def __call__(self, features: torch.Tensor, layout: torch.Tensor) -> Projected:
        if not (replacement := self._settings.vision.projector_model):
            return self._projector(features, layout)
        # No names ask for all outputs, since a replacement need not declare `layer_features`.
        entry = _call(replacement, {"vision_features": _to_send(features, self._settings), "image_layout": layout}, [])
        return Projected(as_torch(entry["image_features"]), entry.tensor("layer_features"))

    def rows(self, features: Value, layout: Value) -> Values:
        """On the CPU, where the fuser wants them."""
        projected = self(as_torch(features), as_torch(layout))
        outputs = {"image_features": projected.image_features, "layer_features": projected.layer_features}
        return {name: rows.float().cpu() for name, rows in outputs.items() if rows is not None}


class TowerStage:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._tower = settings, VisionEncoder(settings)
        self._checks = InputChecks(settings, LanguageCheckpoint(settings.model))
        self._pictures = PictureEncoder(settings, self._encode, ProjectorStage(settings))
        is_replaced = settings.vision.encoder_model or settings.vision.projector_model  # No call may be made yet.
        if target_device(settings).type == "cuda" and not is_replaced:
            self._pictures.warm_up()

    def features(self, pixels: Value, layout: Value) -> Values:
        features = self._pictures.in_turn(lambda: self._encode(as_torch(pixels), as_torch(layout)))
        return {"vision_features": _to_send(features, self._settings)}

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
        return {"image_rows": features.view(torch.uint8), "image_layout": np.array([layout], np.int32)}

    def _encode(self, pixels: torch.Tensor, layout: torch.Tensor) -> torch.Tensor:
        if not (replacement := self._settings.vision.encoder_model):
            return self._tower(pixels, layout)
        inputs = {"pixel_values": _to_send(pixels, self._settings), "image_layout": layout}
        return as_torch(_call(replacement, inputs, ["vision_features"])["vision_features"])


def _to_send(slices: torch.Tensor, settings: Settings) -> torch.Tensor:
    return (slices if settings.server.cuda_pool_mib else slices.cpu()).float()


def _call(model: str, inputs: Values, outputs: list[str]) -> Entry:
    return split_entries(bls.call(model, {name: value[None] for name, value in inputs.items()}, outputs))[0]
