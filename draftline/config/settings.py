"""The top of the settings file."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from draftline.config.decoding import EmbeddingSettings, EngineSettings, SpeculationSettings
from draftline.config.limits import Limits
from draftline.config.lora import LoraSettings
from draftline.config.section import Location, Section, keywords_or_location
from draftline.config.server import ServerSettings
from draftline.config.vision import VisionSettings

DRAFT_KEYWORDS = ("auto", "mtp", "ngram", "none")
_DEVICE = r"^(auto|cpu|cuda(:\d+)?)$"
Device = Annotated[str, Field(pattern=_DEVICE)]


class Settings(Section):
    model: Annotated[Location, Field(min_length=1)] = "HuggingFaceTB/SmolVLM-500M-Instruct"
    """The target: a hub id or a folder, of a model or of a LoRA adapter."""
    draft: Annotated[Location, Field(min_length=1), keywords_or_location(DRAFT_KEYWORDS)] = "auto"
    """`mtp`, `ngram`, `none`, or a draft model or head. `auto` is `mtp` if there is a head, else `ngram`."""
    colocate: bool = False
    """Run the target and the drafter in the orchestrator's process, and pictures with fewer calls."""
    target_device: Device = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    draft_device: Device = "auto"
    """`auto` is the target's device."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU."""
    quantize: Literal["fp8"] | None = None
    """Round a 16-bit target's layers to FP8 as they load, which changes its answers."""
    image_size: PositiveInt | None = None
    """Longest edge that images are resized to before tiling. Unset keeps the model's own."""
    tool_format: str = "auto"
    """How the model writes tool calls and reasoning, such as `qwen` or `llama3`. `auto` reads the chat template."""

    speculation: SpeculationSettings = SpeculationSettings()
    engine: EngineSettings = EngineSettings()
    embeddings: EmbeddingSettings = EmbeddingSettings()
    lora: LoraSettings = LoraSettings()
    vision: VisionSettings = VisionSettings()
    limits: Limits = Limits()
    server: ServerSettings = ServerSettings()

    @field_validator("target_device", "draft_device", mode="before")
    @classmethod
    def _name_the_devices(cls, value: object) -> object:
        if not re.match(_DEVICE, str(value)):
            raise ValueError(f"must be auto, cpu, cuda or cuda:N, got {value!r}")
        return value

    @field_validator("dtype", mode="before")
    @classmethod
    def _take_short_names(cls, value: object) -> object:
        return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(str(value), value)
