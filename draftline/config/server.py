"""The `[server]` table."""

from draftline.config.section import Section


class ServerSettings(Section):
    host: str = "127.0.0.1"
    """Address that every port listens on."""
