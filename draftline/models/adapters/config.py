"""Reads `adapter_config.json`, and refuses by name what is not built. Loads no torch."""

import math
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError, field_validator, model_validator

from draftline.errors import SetupError
from draftline.models.files.formats import read_table

CONFIG_FILE = "adapter_config.json"
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "layers_pattern"),
    *("lorap_lr_ratio", "lorap_emb_lr", "lora_dtype", "merge_weights", "unsloth_fixed"),
}
"""They concern training, or only qualify a key that is refused. The last are other trainers' and early peft's."""
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, also change the base's weights."""
_REMEDY = "merge the adapter with peft's merge_and_unload(), and serve the result"


class AdapterConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    target_modules: str | list[str] = "all-linear"
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None}

    @field_validator("rank_pattern", "alpha_pattern", "target_modules", "exclude_modules")
    @classmethod
    def _compile(cls, value: Any) -> Any:
        for pattern in value if isinstance(value, dict) else [value] if isinstance(value, str) else []:
            try:
                re.compile(rf"(.*\.)?({pattern})" if isinstance(value, dict) else pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is no regular expression: {error.msg}") from error
        return value

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        table = read_table(folder / CONFIG_FILE)
        if unbuilt := [f"{key} = {value!r:.60}" for key, value in table.items() if _is_unbuilt(key, value)]:
            raise SetupError(f"{CONFIG_FILE} of {name} has {', '.join(unbuilt)}, which is not built; {_REMEDY}")
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            problem = error.errors()[0]
            raise SetupError(f"{CONFIG_FILE} of {name}: {problem['loc'][0]}: {problem['msg']}") from error

    @property
    def highest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank(self, path: str) -> int:
        """`path` is the module's in the model that was trained."""
        return _by_pattern(self.rank_pattern, path, self.r)

    def scale(self, path: str) -> float:
        rank = self.rank(path)
        return _by_pattern(self.alpha_pattern, path, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, path: str) -> bool:
        if _names(self.exclude_modules, path):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear" or _names(self.target_modules, path)
        layers = self.layers_to_transform
        layer = next(int(word) for word in path.split(".") if word.isdigit())
        is_in_layers = layers in (layer, []) or (isinstance(layers, list) and layer in layers)
        return path in self.target_modules or (is_in_layers and _names(self.target_modules, path))


def _is_unbuilt(key: str, value: Any) -> bool:
    """peft writes every option that it has. One that we do not know must be off."""
    match key:
        case "peft_type":
            return value != "LORA"
        case "bias":
            return value != "none"
        case "init_lora_weights":
            return value not in _PLAIN_INITS
    return bool(value) and key not in AdapterConfig.model_fields and key not in _WITHOUT_EFFECT


def _by_pattern(patterns: dict[str, Any], path: str, default: Any) -> Any:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", path)), default)


def _names(modules: str | list[str], path: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, path))
    return any(f".{path}".endswith(f".{module}") for module in modules)
