"""`embedding_fuser`."""

from dataclasses import replace

import numpy as np
import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.prompts.checks import InputChecks
from draftline.prompts.fuser import Fuser, fuser_input
from draftline.serving.models.base import CallModel
from draftline.serving.protocol.entries import Entry, Values, split_entries, stack_entries
from draftline.serving.protocol.prompt_inputs import PromptReader
from draftline.serving.protocol.raw_tensors import rows_from_raw, rows_to_raw


class FuserModel(CallModel):
    def load(self, settings: Settings) -> None:
        self._fuser = Fuser(settings)
        self._checks = InputChecks(settings)
        self._reader = PromptReader(settings)

    def answer(self, inputs: Values) -> Values:
        return stack_entries([self._fuse(entry) for entry in split_entries(inputs)], {"input_ids": -1})

    def _fuse(self, entry: Entry) -> Values:
        _take_projected_features(entry)
        if is_raw := "raw_image_rows" in entry:
            _take_raw_rows(entry, self._checks.dtype)
        given = self._reader.read(entry)
        self._checks.sources(given)
        prompt = self._fuser(replace(fuser_input(given), layer_features=entry.tensor("layer_features")))
        assert prompt.rows is not None
        lengths = np.array([len(prompt)], np.int32)
        outputs = {"input_ids": prompt.ids, "input_lengths": lengths, "position_ids": prompt.position_ids}
        if is_raw:
            return outputs | {"raw_embeds": rows_to_raw(prompt.rows, prompt.layer_rows, self._checks.dtype)}
        layers = None if prompt.layer_rows is None else prompt.layer_rows.float()
        return outputs | {"input_embeds": prompt.rows.float(), "layer_embeds": layers}


def _take_raw_rows(entry: Entry, dtype: torch.dtype) -> None:
    if others := [name for name in ("image_features", "layer_features") if name in entry]:
        raise InvalidRequest(f"send images in one form only, got raw_image_rows and {others[0]}")
    entry["image_features"], layers = rows_from_raw(entry["raw_image_rows"], "raw_image_rows", dtype)
    if layers is not None:
        entry["layer_features"] = layers


def _take_projected_features(entry: Entry) -> None:
    """In `encode` the projector's rows come under a name of their own, padded if there is a batch."""
    if "projected_features" not in entry:
        return
    if "image_features" in entry:
        raise InvalidRequest("send images in one form only, got projected_features and image_features")
    features, layers = entry.pop("projected_features"), entry.pop("layer_features", None)
    count = int(entry["image_layout"][:, 1].sum()) if "image_layout" in entry else len(features)
    if count:
        entry["image_features"] = features[:count]
        if layers is not None:
            entry["layer_features"] = layers[:, :count]
