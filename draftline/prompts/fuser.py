"""The last stage: token rows, image features and a caller's own rows become one matrix."""

from dataclasses import dataclass

import numpy as np
import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.kernels.cpu.rows import edit_rows
from draftline.models.language import LanguageCheckpoint
from draftline.models.vision.families import find_family
from draftline.prompts.checks import InputChecks, check_finite, check_shape
from draftline.prompts.inputs import PromptInput
from draftline.prompts.prompt import NO_ID, EmbeddingEdits, Prompt


@dataclass(frozen=True, eq=False)
class FuserInput:
    input_ids: torch.Tensor | None = None
    """[L]. The model's image token and -1 are the placeholders that `image_features` fills."""
    image_features: torch.Tensor | None = None
    """[rows, H]."""
    layer_features: torch.Tensor | None = None
    """[n, rows, H]."""
    position_ids: torch.Tensor | None = None
    prompt_embedding_table: torch.Tensor | None = None
    text_weights: torch.Tensor | None = None
    feature_weights: torch.Tensor | None = None
    edits: EmbeddingEdits | None = None
    input_embeds: torch.Tensor | None = None
    """[L, H]: passed through, with `input_ids`, `position_ids` and `layer_embeds`."""
    layer_embeds: torch.Tensor | None = None


def fuser_input(given: PromptInput) -> FuserInput:
    return FuserInput(
        input_ids=given.input_ids,
        image_features=given.image_features,
        position_ids=given.position_ids,
        prompt_embedding_table=given.prompt_embedding_table,
        text_weights=given.text_weights,
        feature_weights=given.feature_weights,
        edits=given.edits,
        input_embeds=given.input_embeds,
        layer_embeds=given.layer_embeds,
    )


class Fuser:
    """Works on the CPU, where the engine wants a prompt's rows; the table stays in its mapped file."""

    def __init__(self, settings: Settings) -> None:
        language = LanguageCheckpoint(settings.model, settings.engine.random_weights)
        family = find_family(settings)
        self._checks = InputChecks(settings)
        self._table, self._scale = language.embedding_table(), language.embedding_scale(self._checks.dtype)
        self._span_token = language.span_token
        self._placeholder_id = family.placeholder_id if family else NO_ID

    def __call__(self, given: FuserInput) -> Prompt:
        if given.input_embeds is not None:
            return pass_through(given, self._checks)
        if given.input_ids is None:
            raise InvalidRequest("send input_ids or input_embeds, got neither")
        ids, filled, features = self._place_features(given, given.input_ids)
        rows = self._token_rows(ids, given.edits)
        layers = self._layer_rows(given, len(ids), filled)
        if given.text_weights is None and given.feature_weights is None:
            rows.index_copy_(0, filled, features)
        else:
            text_weights, feature_weights = _weights(given, len(ids))
            mixed = rows.float() * text_weights
            mixed[filled] += features.float() * feature_weights[filled]
            rows = check_finite(mixed, "the weighted rows", rows.dtype)
            layers = None if layers is None else (layers * feature_weights).to(rows.dtype)
        return _prompt(ids, rows, given.position_ids, layers, self._checks)

    def _place_features(self, given: FuserInput, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The final ids, the positions that have a feature row (images' first), and those rows."""
        checks = self._checks
        table = self._optional_rows(given.prompt_embedding_table, "prompt_embedding_table")
        features = self._optional_rows(given.image_features, "image_features")
        ids = checks.ids(ids, table_rows=len(table))
        name = "image_features"
        if len(table) and not (ids >= checks.vocab_size).any():
            if len(features) or not self._slots(ids).any():
                raise InvalidRequest(
                    f"prompt_embedding_table needs image markers or ids from {checks.vocab_size} up "
                    f"to place its {len(table)} rows, got none"
                )
            name, features = "prompt_embedding_table", table
            ids = ids.masked_fill(self._slots(ids), NO_ID)
        weights = given.feature_weights
        is_row_for_row = weights is not None and weights.numel() == len(features) == len(ids)
        if is_row_for_row and ids.max() < checks.vocab_size:
            return ids, torch.arange(len(ids)), features
        ids = self._widen_markers(ids, len(features), name)
        slots = self._slots(ids).nonzero().flatten()
        if self._span_token is not None and name == "image_features":  # The engine finds an image by its ids.
            ids = ids.index_fill(0, slots, self._span_token)
        from_table = (ids >= checks.vocab_size).nonzero().flatten()
        if len(from_table):
            features = torch.cat([features, table[ids[from_table] - checks.vocab_size]])
        return ids.index_fill(0, from_table, NO_ID), torch.cat([slots, from_table]), features

    def _widen_markers(self, ids: torch.Tensor, rows: int, name: str) -> torch.Tensor:
        """Placeholders that stand alone are markers, and share the rows equally."""
        slots = self._slots(ids)
        count = int(slots.sum())
        if count == rows:
            return ids
        if not rows:
            raise InvalidRequest(f"the prompt has {count} image markers or ids of -1, but 0 images came")
        if not count or rows % count or (slots[1:] & slots[:-1]).any():
            raise InvalidRequest(
                f"{name} has {rows} rows, but the prompt has {count} placeholders (image markers or ids of -1); "
                "give one for each row, or one for each image if the images have equally many rows"
            )
        self._checks.length(len(ids) - count + rows)
        return ids.repeat_interleave(torch.where(slots, rows // count, 1))

    def _slots(self, ids: torch.Tensor) -> torch.Tensor:
        return (ids == self._placeholder_id) | (ids == NO_ID)

    def _optional_rows(self, rows: torch.Tensor | None, name: str) -> torch.Tensor:
        if rows is None:
            return torch.empty(0, self._checks.hidden_size, dtype=self._checks.dtype)
        return self._checks.rows(rows, name, "rows")

    def _token_rows(self, ids: torch.Tensor, edits: EmbeddingEdits | None) -> torch.Tensor:
        """Zero where there is no token."""
        rows = self._table.index_select(0, ids.clamp(min=0)).to(self._checks.dtype)
        rows = rows if self._scale == 1 else rows * self._scale
        if edits:
            rows = edit_rows(rows, ids, edits.ids, edits.rows, edits.keep)
        return rows.index_fill_(0, (ids == NO_ID).nonzero().flatten(), 0)

    def _layer_rows(self, given: FuserInput, length: int, filled: torch.Tensor) -> torch.Tensor | None:
        if given.layer_features is None:
            return None
        image_rows = 0 if given.image_features is None else len(given.image_features)
        features = self._checks.layer_rows(given.layer_features, "layer_features", image_rows)
        layers = features.new_zeros(len(features), length, features.shape[-1])
        layers[:, filled[:image_rows]] = features
        return layers


def pass_through(given: FuserInput, checks: InputChecks) -> Prompt:
    """The prompt for `input_embeds`, which needs no table."""
    assert given.input_embeds is not None
    check_shape(given.input_embeds, "input_embeds", "L", checks.hidden_size)
    length = len(given.input_embeds)
    checks.length(length)
    ids = torch.full((length,), NO_ID) if given.input_ids is None else checks.ids(given.input_ids, length=length)
    rows = checks.rows(given.input_embeds, "input_embeds", length)
    layers = None if given.layer_embeds is None else checks.layer_rows(given.layer_embeds, "layer_embeds", length)
    return _prompt(ids, rows, given.position_ids, layers, checks)


def _weights(given: FuserInput, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    def column(weights: torch.Tensor | None, name: str) -> torch.Tensor:
        if weights is None:
            raise InvalidRequest(f"text_weights and feature_weights come together, got no {name}")
        check_shape(weights, name, length)
        return check_finite(weights, name, torch.float32).cpu()[:, None]

    return column(given.text_weights, "text_weights"), column(given.feature_weights, "feature_weights")


def _prompt(
    ids: torch.Tensor,
    rows: torch.Tensor,
    positions: torch.Tensor | None,
    layers: torch.Tensor | None,
    checks: InputChecks,
) -> Prompt:
    position_ids = None if positions is None else checks.positions(positions, len(ids)).numpy().astype(np.int32)
    return Prompt(ids.numpy().astype(np.int32), rows.contiguous(), position_ids, layers)
