"""The prompt stages as calls to their Triton models. No tensor of theirs is on a GPU, so the caller needs none."""

import numpy as np
import torch

from draftline.config import Settings
from draftline.devices import dtype_on, target_device
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.family import ImageLayout
from draftline.prompts.encoder import Stages
from draftline.prompts.fuser import Fuser, FuserInput
from draftline.prompts.inputs import PromptInput
from draftline.prompts.pictures import EncodedPicture, Picture
from draftline.prompts.preprocessor import LayoutOf, Preprocessed, Preprocessor
from draftline.prompts.prompt import EmbeddingEdits, Prompt
from draftline.serving import bls
from draftline.serving.lanes import LONG_TEXT_BYTES
from draftline.serving.protocol.catalog import MODELS
from draftline.serving.protocol.entries import Entry, Values, as_torch, split_entries, strings
from draftline.serving.protocol.raw_tensors import from_raw, rows_from_raw, rows_to_raw

_TORCH_DTYPES = {"UINT8": torch.uint8, "INT32": torch.int32, "FP16": torch.float16, "FP32": torch.float32}
_FUSED_AS_THEY_ARE = (
    "input_ids",
    "position_ids",
    "prompt_embedding_table",
    "text_weights",
    "feature_weights",
)


class RemoteStages:
    """Rows are copied out of Triton's shared memory, which the feature cache and the queue would fill."""

    def __init__(self, settings: Settings) -> None:
        self._dtype = dtype_on(target_device(settings), settings)
        self._text_preprocessor = Preprocessor(settings)
        # The call takes longer than the fusing. A table that is mapped from its file costs no memory here.
        may_fuse = settings.colocate and not settings.engine.random_weights
        self._own_fuser = Fuser(settings) if may_fuse and LanguageCheckpoint(settings.model).is_native else None

    def stages(self) -> Stages:
        return Stages(self._preprocess, self._encode_picture, self._own_fuser or self._fuse)

    def _preprocess(self, given: PromptInput, layout_of: LayoutOf | None) -> Preprocessed:
        if (layout_of or not len(given.pictures)) and _text_length(given) <= LONG_TEXT_BYTES:
            # Short text takes less time than a call. A long chat's template would keep the GIL from the loop.
            return self._text_preprocessor(given, layout_of)
        texts = {"text_input": given.text, "messages": given.messages}
        inputs = {name: strings(text) for name, text in texts.items() if text is not None} | {
            "image": strings(*given.images) if given.images else None,
            "image_bytes_input": given.image_pixels,
            "image_input": given.pixel_values,
            "input_ids": given.input_ids,
            "add_special_tokens": None if given.add_special_tokens is None else np.array([given.add_special_tokens]),
            "tokenize": np.array([True]) if given.may_exceed_context else None,
            **given.chat_tensors,
        }
        entry = _call("preprocessing", inputs, ["input_ids", "image_layout", "position_ids"])
        return Preprocessed(**{name: as_torch(value) for name, value in entry.items()})

    def _encode_picture(self, picture: Picture, number: int) -> EncodedPicture:
        if isinstance(picture, torch.Tensor):
            inputs: Values = {"image_bytes_input" if picture.dtype == torch.uint8 else "image_input": picture[None]}
        else:
            inputs = {"image": strings(picture)}
        inputs["image_number"] = np.array([number], np.int32)
        entry = _call("vision_encoder", inputs, ["raw_image_rows", "image_layout"])
        (layout,) = entry["image_layout"].tolist()
        return EncodedPicture(
            ImageLayout(*layout), from_raw(entry["raw_image_rows"].copy(), "raw_image_rows", self._dtype)
        )

    def _fuse(self, given: FuserInput) -> Prompt:
        inputs = {name: getattr(given, name) for name in _FUSED_AS_THEY_ARE} | _edit_tensors(given.edits)
        if given.image_features is not None:
            inputs["raw_image_rows"] = rows_to_raw(given.image_features, given.layer_features, self._dtype)
        entry = _call("embedding_fuser", inputs, ["input_ids", "input_embeds", "raw_embeds", "position_ids"])
        if "raw_embeds" in entry:
            rows, layers = rows_from_raw(entry["raw_embeds"].copy(), "raw_embeds", self._dtype)
        else:
            rows, layers = as_torch(entry["input_embeds"]).to(self._dtype), None
        return Prompt(entry["input_ids"], rows, entry.get("position_ids"), layers)


def _text_length(given: PromptInput) -> int:
    options = (value[0] for value in given.chat_tensors.values() if value.dtype == object)
    return len(given.text or given.messages or "") + sum(map(len, options))


def _call(stage: str, inputs: Values, outputs: list[str]) -> Entry:
    datatypes = {tensor.name: tensor.datatype for tensor in MODELS[stage].inputs}
    batch = {
        name: (value if isinstance(value, np.ndarray) else value.to(_TORCH_DTYPES[datatypes[name]]))[None]
        for name, value in inputs.items()
        if value is not None and len(value)
    }
    return split_entries(bls.call(stage, batch, outputs))[0]


def _edit_tensors(edits: EmbeddingEdits | None) -> Values:
    """The rows themselves, not an overlay's name, so that prompt and answer see one version of it."""
    if edits is None:
        return {}
    added = edits.keep.bool()
    return {
        "embedding_override_ids": edits.ids[~added],
        "embedding_override_rows": edits.rows[~added],
        "embedding_add_ids": edits.ids[added],
        "embedding_add_rows": edits.rows[added],
    }
