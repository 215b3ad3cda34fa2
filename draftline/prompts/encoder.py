"""Runs the stages that a request needs, and no others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from draftline.config import Settings
from draftline.models.vision.encoder import VisionEncoder
from draftline.models.vision.families import find_family, require_family
from draftline.models.vision.projector import Projector
from draftline.prompts.checks import InputChecks
from draftline.prompts.feature_cache import FeatureCache, image_key
from draftline.prompts.fuser import Fuser, FuserInput, fuser_input, pass_through
from draftline.prompts.inputs import PromptInput
from draftline.prompts.pictures import EncodedPicture, EncodeImages, Picture, PictureEncoder, Project
from draftline.prompts.preprocessor import LayoutOf, Preprocessed, Preprocessor
from draftline.prompts.prompt import NO_ID, Prompt


@dataclass(frozen=True)
class Stages:
    preprocess: Callable[[PromptInput, LayoutOf | None], Preprocessed]
    encode_picture: Callable[[Picture, int], EncodedPicture]
    fuse: Callable[[FuserInput], Prompt]

    @classmethod
    def local(
        cls, settings: Settings, encode_images: EncodeImages | None = None, project: Project | None = None
    ) -> Self:
        pictures = PictureEncoder(settings, encode_images or VisionEncoder(settings), project or Projector(settings))
        return cls(Preprocessor(settings), pictures, Fuser(settings))


class PromptEncoder:
    """Thread-safe, if its stages are."""

    def __init__(self, settings: Settings, stages: Stages | None = None) -> None:
        self._settings = settings
        self._checks = InputChecks(settings)
        self._family = find_family(settings)
        self._stages = stages or Stages.local(settings)
        self._cache = FeatureCache[EncodedPicture](settings.vision.feature_cache_mib * 2**20)

    def encode(self, given: PromptInput, cache_salt: str = "") -> Prompt:
        self._checks.sources(given)
        if given.input_embeds is not None:
            return pass_through(fuser_input(given), self._checks)
        self._check_rows(given)
        if len(given.pictures):
            require_family(self._family, self._settings)
            return self._stages.fuse(self._with_images(given, fuser_input(given), cache_salt))
        ids = self._stages.preprocess(given, None).input_ids if given.input_ids is None else given.input_ids
        plain_ids = ids.tolist()  # Each operation of torch or NumPy would give up the GIL, and wait to get it back.
        # In ids that a caller sends, the image token is a token like any other; in text it is a marker.
        has_markers = given.input_ids is None and self._family is not None and self._family.placeholder_id in plain_ids
        if has_markers or NO_ID in plain_ids or _has_own_rows(given):
            return self._stages.fuse(replace(fuser_input(given), input_ids=ids.cpu()))
        return Prompt(np.array(plain_ids, np.int32))

    def tokenize(self, given: PromptInput) -> torch.Tensor:
        """With a placeholder for each image row. No tower runs."""
        return self._stages.preprocess(given, None).input_ids

    def _check_rows(self, given: PromptInput) -> None:
        """The fuser checks these too, but only after they have been copied and the tower has run."""
        table = given.prompt_embedding_table
        if table is not None:
            self._checks.rows(table, "prompt_embedding_table", "rows")
        if given.image_features is not None:
            self._checks.rows(given.image_features, "image_features", "rows")
        if given.input_ids is not None:
            self._checks.ids(given.input_ids, table_rows=0 if table is None else len(table))

    def _with_images(self, given: PromptInput, fusing: FuserInput, cache_salt: str) -> FuserInput:
        keys = [image_key(picture, cache_salt) for picture in given.pictures]
        found: dict[bytes, EncodedPicture] = {}

        def encoded(index: int) -> EncodedPicture:
            if (key := keys[index]) not in found:
                found[key] = self._cache.get(key) or self._encode_picture(key, given.pictures[index], index + 1)
            return found[key]

        # On demand, so that no tower runs for a prompt whose text is refused, or past the context's end.
        prepared = self._stages.preprocess(given, lambda index: encoded(index).layout)
        parts = [encoded(index).features for index in range(len(keys))]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return replace(
            fusing,
            input_ids=prepared.input_ids,
            image_features=features[0],
            layer_features=features[1:] if len(features) > 1 else None,
            position_ids=prepared.position_ids if given.position_ids is None else given.position_ids,
        )

    def _encode_picture(self, key: bytes, picture: Picture, number: int) -> EncodedPicture:
        self._cache.put(key, encoded := self._stages.encode_picture(picture, number))
        return encoded


def _has_own_rows(given: PromptInput) -> bool:
    tensors = (given.image_features, given.prompt_embedding_table, given.text_weights, given.feature_weights)
    return any(tensor is not None for tensor in (*tensors, given.position_ids))
