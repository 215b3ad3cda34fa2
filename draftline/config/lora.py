"""The `[lora]` table."""

from pydantic import Field, PositiveInt

from draftline.config.section import Folder, Section


class LoraSettings(Section):
    adapter_dir: Folder | None = None
    """Folder of PEFT adapters, one folder each, that requests pick by name."""
    max_adapters: PositiveInt = 8
    """Different adapters in the batch at once. Each has room on the device; requests for others wait."""
    max_rank: int = Field(default=64, ge=1, le=1024)
    """The highest rank that there is room for."""
    max_host_adapters: PositiveInt = 32
    """Adapters kept in host memory, so that they need not be read again."""
