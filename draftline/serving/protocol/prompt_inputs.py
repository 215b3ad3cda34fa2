"""Reads a row's prompt tensors into what the stages take."""

import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.models.language import LanguageCheckpoint
from draftline.prompts.edits import EditResolver
from draftline.prompts.inputs import PromptInput
from draftline.prompts.prompt import EmbeddingEdits
from draftline.serving.protocol.entries import Row
from draftline.serving.protocol.image_urls import ImageFetcher
from draftline_client.tensors import EDITS

_EMBEDS = ("input_embeds", "input_embeds_fp16", "input_embeds_bf16")
_LENGTH_AXES = dict.fromkeys(("input_ids", *_EMBEDS, "text_weights", "feature_weights"), 0) | {
    "position_ids": 1,
    "layer_embeds": 1,
}


class PromptReader:
    """Thread-safe. It may fetch images, so it belongs off the threads that must stay quick."""

    def __init__(self, settings: Settings) -> None:
        self._hidden_size = LanguageCheckpoint(settings.model).hidden_size
        self._edits = EditResolver(settings)
        self._fetcher = ImageFetcher(settings)

    def read(self, row: Row) -> PromptInput:
        row = _without_padding(row)
        return PromptInput(
            text=row.text("text_input"),
            messages=row.text("messages"),
            images=self._images(row),
            image_pixels=row.tensor("image_bytes_input"),
            pixel_values=row.tensor("image_input"),
            input_ids=row.tensor("input_ids"),
            input_embeds=self._rows(row, _only_one(row, _EMBEDS)),
            position_ids=row.tensor("position_ids"),
            layer_embeds=row.tensor("layer_embeds"),
            image_features=self._rows(row, "image_features"),
            prompt_embedding_table=row.tensor("prompt_embedding_table"),
            text_weights=row.tensor("text_weights"),
            feature_weights=row.tensor("feature_weights"),
            edits=self._read_edits(row),
        )

    def _images(self, row: Row) -> list[bytes]:
        """Empty strings pad a batch, and are skipped."""
        if _only_one(row, ("image", "image_url_input")) == "image":
            return [image for image in row.get("image", ()) if image]
        return self._fetcher.fetch_all([url for url in row["image_url_input"] if url])

    def _read_edits(self, row: Row) -> EmbeddingEdits | None:
        if not any(tensor.name in row for tensor in EDITS):
            return None
        return self._edits.resolve(
            row.text("embedding_overlay"),
            row.tensor("embedding_override_ids"),
            self._rows(row, "embedding_override_rows"),
            row.tensor("embedding_add_ids"),
            self._rows(row, "embedding_add_rows"),
        )

    def _rows(self, row: Row, name: str) -> torch.Tensor | None:
        """`/generate` cannot carry shapes: it delivers a matrix as one long row."""
        rows = row.tensor(name)
        if rows is not None and len(rows) == 1 and rows.shape[1] % self._hidden_size == 0:
            return rows.reshape(-1, self._hidden_size)
        return rows


def _only_one(row: Row, names: tuple[str, ...]) -> str:
    present = [name for name in names if name in row]
    if len(present) > 1:
        raise InvalidRequest(f"send only one of {', '.join(names)}, got {' and '.join(present)}")
    return present[0] if present else names[0]


def _without_padding(row: Row) -> Row:
    if "input_lengths" not in row:
        return row
    length = row.scalar("input_lengths")
    padded = next((len(row[name]) for name in ("input_ids", *_EMBEDS) if name in row), 0)
    if not 1 <= length <= padded:
        raise InvalidRequest(f"input_lengths must lie between 1 and the {padded} ids or rows sent, got {length}")
    trimmed = Row(row)
    for name, axis in _LENGTH_AXES.items():
        # A tensor of another length is left for the checks, which name the mismatch.
        if name in row and row[name].shape[axis] == padded:
            trimmed[name] = row[name][:, :length] if axis else row[name][:length]
    return trimmed
