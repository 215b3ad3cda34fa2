"""What passes between the launcher and the processes that it starts."""

import os
from pathlib import Path
from typing import Literal, Self

from draftline.config import Settings, load_settings
from draftline.errors import SetupError

SETTINGS_VARIABLE = "DRAFTLINE_SETTINGS"
CONFIG_VARIABLE = "DRAFTLINE_CONFIG"
NOTICES_VARIABLE = "DRAFTLINE_NOTICES"

Notice = Literal[
    "listening", "built", "ready", "frontend_ready", "connected", "failed", "draining", "drained", "frontend_drained"
]


def settings_from_environment() -> Settings:
    """The launcher's settings as JSON, else the file that DRAFTLINE_CONFIG names, else the defaults."""
    if text := os.environ.get(SETTINGS_VARIABLE):
        return Settings.model_validate_json(text)
    path = os.environ.get(CONFIG_VARIABLE)
    return load_settings(Path(path) if path else None)


def check_numpy(numpy_version: str) -> None:
    if not numpy_version.startswith("1."):
        raise SetupError(
            f"Triton's Python backend corrupts tensors under NumPy {numpy_version}; run: pip install 'numpy>=1.26,<2'"
        )


class Notices:
    """A folder in which the launcher and the models leave word for each other. It works before any port."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    @classmethod
    def from_environment(cls) -> Self:
        """Under a bare tritonserver there is no folder, and no one to tell."""
        folder = os.environ.get(NOTICES_VARIABLE)
        return cls(Path(folder) if folder else None)

    def post(self, notice: Notice, text: str = "") -> None:
        """The first text stays, since later failures tend to follow from it."""
        if self._folder and self.read(notice) is None:
            unfinished = self._folder / f"{notice}.{os.getpid()}"
            unfinished.write_text(text)
            unfinished.replace(self._folder / notice)

    def read(self, notice: Notice) -> str | None:
        try:
            return (self._folder / notice).read_text() if self._folder else None
        except FileNotFoundError:
            return None
