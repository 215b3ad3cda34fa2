"""Reads a batch entry's prompt tensors into what the stages take."""

import torch

from draftline.config import Settings
from draftline.errors import InvalidRequest
from draftline.models.language import LanguageCheckpoint
from draftline.prompts.edits import EditResolver
from draftline.prompts.inputs import PromptInput
from draftline.prompts.prompt import EmbeddingEdits
from draftline.serving.protocol.chat_inputs import chat_options, chat_tensors
from draftline.serving.protocol.entries import Entry
from draftline.serving.protocol.image_urls import ImageFetcher
from draftline_client.tensors import EDITS

_EDITS = frozenset(tensor.name for tensor in EDITS)
_EMBEDS = ("input_embeds", "input_embeds_fp16", "input_embeds_bf16")
_LENGTH_AXES = dict.fromkeys(("input_ids", *_EMBEDS, "text_weights", "feature_weights"), 0) | {
    "position_ids": 1,
    "layer_embeds": 1,
}


class PromptReader:
    """Thread-safe. It may fetch images, so it belongs off the threads that must stay quick."""

    def __init__(self, settings: Settings) -> None:
        self._hidden_size = LanguageCheckpoint(settings.model).hidden_size
        self._limits = settings.limits
        self._edits = EditResolver(settings)
        self._fetcher = ImageFetcher(settings)

    def read(self, entry: Entry) -> PromptInput:
        entry = _without_padding(entry)
        return PromptInput(
            chat_options=chat_options(entry, self._limits),
            chat_tensors=chat_tensors(entry),
            add_special_tokens=entry.scalar("add_special_tokens"),
            may_exceed_context=entry.scalar("tokenize"),
            text=entry.text("text_input"),
            messages=entry.text("messages"),
            images=self._images(entry),
            image_pixels=entry.tensor("image_bytes_input"),
            pixel_values=entry.tensor("image_input"),
            input_ids=entry.tensor("input_ids"),
            input_embeds=self._rows(entry, _only_one(entry, _EMBEDS)),
            position_ids=entry.tensor("position_ids"),
            layer_embeds=entry.tensor("layer_embeds"),
            image_features=self._rows(entry, "image_features"),
            prompt_embedding_table=entry.tensor("prompt_embedding_table"),
            text_weights=entry.tensor("text_weights"),
            feature_weights=entry.tensor("feature_weights"),
            edits=self._read_edits(entry),
        )

    def _images(self, entry: Entry) -> list[bytes]:
        """Empty strings pad a batch, and are skipped."""
        if _only_one(entry, ("image", "image_url_input")) == "image":
            return [image for image in entry.get("image", ()) if image]
        return self._fetcher.fetch_all([url for url in entry["image_url_input"] if url])

    def _read_edits(self, entry: Entry) -> EmbeddingEdits | None:
        if _EDITS.isdisjoint(entry):
            return None
        return self._edits.resolve(
            entry.text("embedding_overlay"),
            entry.tensor("embedding_override_ids"),
            self._rows(entry, "embedding_override_rows"),
            entry.tensor("embedding_add_ids"),
            self._rows(entry, "embedding_add_rows"),
        )

    def _rows(self, entry: Entry, name: str) -> torch.Tensor | None:
        """`/generate` cannot carry shapes: it delivers a matrix as one long row."""
        rows = entry.tensor(name)
        if rows is not None and len(rows) == 1 and rows.shape[1] % self._hidden_size == 0:
            return rows.reshape(-1, self._hidden_size)
        return rows


def _only_one(entry: Entry, names: tuple[str, ...]) -> str:
    present = [name for name in names if name in entry]
    if len(present) > 1:
        raise InvalidRequest(f"send only one of {', '.join(names)}, got {' and '.join(present)}")
    return present[0] if present else names[0]


def _without_padding(entry: Entry) -> Entry:
    if "input_lengths" not in entry:
        return entry
    length = entry.scalar("input_lengths")
    padded = next((len(entry[name]) for name in ("input_ids", *_EMBEDS) if name in entry), 0)
    if not 1 <= length <= padded:
        raise InvalidRequest(f"input_lengths must lie between 1 and the {padded} ids or rows sent, got {length}")
    trimmed = Entry(entry)
    for name, axis in _LENGTH_AXES.items():
        # A tensor of another length is left for the checks, which name the mismatch.
        if name in entry and entry[name].shape[axis] == padded:
            trimmed[name] = entry[name][:, :length] if axis else entry[name][:length]
    return trimmed
