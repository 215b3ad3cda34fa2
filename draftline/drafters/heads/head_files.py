"""The files of a head that may be replaced while it serves."""

import shutil
from contextlib import suppress
from pathlib import Path

import torch

from draftline.config import Settings
from draftline.config.settings import DRAFT_KEYWORDS
from draftline.errors import SetupError
from draftline.file_stamps import stamp_files
from draftline.models.checkpoint import Checkpoint

_PATTERNS = ("config.json", "*.safetensors", "pytorch_model*.bin", "*.index.json")
_NOTES = {"target", "training", "transformers_version", "_name_or_path"}
"""Keys of a config that say where a head came from, and not what it computes."""


def watched_folder(settings: Settings) -> Path | None:
    """Links are left as they are, so that one may be pointed at another head."""
    is_named = settings.draft not in DRAFT_KEYWORDS and settings.speculation.head_poll_seconds
    return folder if is_named and (folder := Path(settings.draft).expanduser()).is_dir() else None


def stamp_of(folder: Path | None) -> str:
    """Changes whenever a head's file does. Empty if there is none."""
    with suppress(OSError):  # The folder may go at any time.
        return stamp_files(*_files(folder)) if folder else ""
    return ""


def copy_head(folder: Path, destination: Path) -> None:
    """Weights are read through a mapping, which kills the process if a writer truncates the file under it."""
    for file in _files(folder):
        shutil.copyfile(file, destination / file.name)


class HeadShape:
    """What a replacement must have in common with the head that runs."""

    def __init__(self, head: Checkpoint) -> None:
        self._config = {key: value for key, value in head.config.items() if key not in _NOTES}
        self._tensors = {name: list(head.shape(name)) for name in head.keys()}  # noqa: SIM118

    def require_of(self, head: Checkpoint) -> None:
        other = HeadShape(head)
        for label, ours, theirs in (
            ("{} in config.json", self._config, other._config),
            ("tensor {}", self._tensors, other._tensors),
        ):
            for key in sorted(ours.keys() | theirs.keys()):
                if ours.get(key) != theirs.get(key):
                    raise SetupError(
                        f"its {label.format(key)} is {theirs.get(key, 'missing')}, and the running head's "
                        f"{ours.get(key, 'missing')}; a head of another shape needs a restart"
                    )


def require_sound(head: Checkpoint) -> None:
    """Such weights would change no answer, but no draft would pass."""
    for name in head.keys():  # noqa: SIM118
        tensor = head[name]
        if tensor.is_floating_point() and not torch.isfinite(tensor.float()).all():
            raise SetupError(f"its tensor {name} has values that are not finite")
        if tensor.ndim == 2 and not tensor.any():
            raise SetupError(f"its tensor {name} is all zeros, as in a file that is not yet written to its end")


def _files(folder: Path) -> list[Path]:
    return sorted(file for pattern in _PATTERNS for file in folder.glob(pattern))
