"""Builds one request's embedding edits from a named overlay and its own rows."""

import re
import threading
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.file_stamps import stamp_files
from draftline.prompts.checks import InputChecks, check_finite, check_range, check_shape
from draftline.prompts.prompt import EmbeddingEdits

_OVERLAY_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_TENSOR_NAMES = ("override_ids", "override_rows", "add_ids", "add_rows")
_OVERLAYS_KEPT = 64


class EditResolver:
    """Thread-safe. Edits are never changed once made, so a running request keeps the version it began with."""

    def __init__(self, settings: Settings) -> None:
        self._checks = InputChecks(settings)
        self._max_rows = settings.embeddings.max_edit_rows
        self._folder = Path(settings.embeddings.overlay_dir) if settings.embeddings.overlay_dir else None
        if self._folder and not self._folder.is_dir():
            raise SetupError(f"embeddings.overlay_dir must be a folder, got {self._folder}")
        self._overlays: dict[str, tuple[str, EmbeddingEdits | None]] = {}
        self._lock = threading.Lock()

    def resolve(
        self,
        overlay: str | None = None,
        override_ids: torch.Tensor | None = None,
        override_rows: torch.Tensor | None = None,
        add_ids: torch.Tensor | None = None,
        add_rows: torch.Tensor | None = None,
    ) -> EmbeddingEdits | None:
        """In order: the overlay's replacements, its additions, the request's replacements, its additions."""
        edits = self._overlay(overlay) if overlay else None
        edits = self._lay_over(edits, override_ids, override_rows, "embedding_override", keep=0)
        return self._lay_over(edits, add_ids, add_rows, "embedding_add", keep=1)

    def _lay_over(
        self,
        below: EmbeddingEdits | None,
        ids: torch.Tensor | None,
        rows: torch.Tensor | None,
        name: str,
        keep: int,
    ) -> EmbeddingEdits | None:
        if all(tensor is None or tensor.numel() == 0 for tensor in (ids, rows)):
            return below
        if ids is None or rows is None:
            raise InvalidRequest(f"{name}_ids and {name}_rows come together, got only one")
        ids, rows = self._checked(ids, rows, name)
        all_ids = torch.cat([ids, below.ids] if below else [ids]).unique()
        self._check_count(len(all_ids))
        all_rows, all_keep = torch.zeros(len(all_ids), rows.shape[1]), torch.ones(len(all_ids))
        if below:
            at = torch.searchsorted(all_ids, below.ids)
            all_rows[at], all_keep[at] = below.rows, below.keep
        at = torch.searchsorted(all_ids, ids)
        all_rows[at] = all_rows[at] * keep + rows
        all_keep[at] *= keep
        check_finite(all_rows, f"{name}_rows", self._checks.dtype)
        return EmbeddingEdits(all_ids, all_rows, all_keep)

    def _checked(self, ids: torch.Tensor, rows: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        check_shape(ids, f"{name}_ids", "n")
        self._check_count(len(ids))
        check_shape(rows, f"{name}_rows", len(ids), self._checks.hidden_size)
        ids = check_range(ids, f"{name}_ids", 0, self._checks.vocab_size)
        distinct, counts = ids.unique(return_counts=True)
        if len(distinct) < len(ids):
            raise InvalidRequest(
                f"{name}_ids must name each id once, got {int(distinct[counts.argmax()])} {int(counts.max())} times"
            )
        return ids.contiguous(), check_finite(rows, f"{name}_rows", torch.float32).cpu()

    def _check_count(self, count: int) -> None:
        if count > self._max_rows:
            raise InvalidRequest(f"{count} rows are edited, above embeddings.max_edit_rows ({self._max_rows})")

    def _overlay(self, name: str) -> EmbeddingEdits | None:
        if not _OVERLAY_NAME.fullmatch(name):
            raise InvalidRequest(
                f"embedding_overlay must be a name of letters, digits, '_', '-' and '.', not a path; got {name[:80]!r}"
            )
        if self._folder is None:
            raise InvalidRequest(f"embedding_overlay {name!r} came, but the server has no embeddings.overlay_dir")
        path = self._folder / f"{name}.safetensors"
        if not (version := stamp_files(path)):
            known = sorted(file.stem for file in self._folder.glob("*.safetensors"))
            raise InvalidRequest(f"embedding_overlay must be one of {known[:20]}, got {name!r}")
        with self._lock:
            entry = self._overlays.pop(name, None)
            if entry is None or entry[0] != version:
                entry = (version, self._read(path))
            self._overlays[name] = entry
            if len(self._overlays) > _OVERLAYS_KEPT:
                del self._overlays[next(iter(self._overlays))]
            return entry[1]

    def _read(self, path: Path) -> EmbeddingEdits | None:
        try:
            # Read, not mapped: the operator may write over the file while requests use it.
            tensors = safetensors.torch.load(path.read_bytes())
            if not tensors or set(tensors) - set(_TENSOR_NAMES):
                raise InvalidRequest(f"expected tensors among {list(_TENSOR_NAMES)}, got {sorted(tensors)}")
            edits = self._lay_over(None, tensors.get("override_ids"), tensors.get("override_rows"), "override", keep=0)
            return self._lay_over(edits, tensors.get("add_ids"), tensors.get("add_rows"), "add", keep=1)
        except (OSError, SafetensorError, InvalidRequest) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise InvalidRequest(f"embedding_overlay {path.stem!r} cannot be used: {reason}") from error
