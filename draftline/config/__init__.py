"""Settings: one validated TOML file, overridden by flags. Imports no torch."""

from draftline.config.loading import load_settings
from draftline.config.settings import Settings

__all__ = ["Settings", "load_settings"]
