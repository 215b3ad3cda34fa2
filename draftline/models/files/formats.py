"""Tells a checkpoint's format from its small files, and refuses those that are not read. Loads no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftline.errors import SetupError
from draftline.models.files.schemes import Scheme, Unbuilt, read_scheme
from draftline.textfiles import read_json

_QUANTISATION_KEYS = {"quantization_config": None, "compression_config": "compressed-tensors", "quantization": "mlx"}
_QUANTISATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Both map to the method of a table that does not name its own."""


def config_tables(config: dict[str, Any]) -> list[dict[str, Any]]:
    """`config.json`, then the language model's table in it, if it has one."""
    return [config, *(config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict))]


def read_table(path: Path) -> dict[str, Any]:
    table = read_json(path)
    if not isinstance(table, dict):
        raise SetupError(f"{path} must hold a JSON object, got {type(table).__name__}")
    return table


def optional_table(path: Path) -> dict[str, Any]:
    return read_table(path) if path.exists() else {}


def require_known_format(folder: Path, name: str) -> None:
    quantisation_of(folder, name)
    if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin")):
        raise SetupError(f"{name} holds GGUF files, which are not read; use the checkpoint in safetensors")


def quantisation_of(folder: Path, name: str) -> Scheme | None:
    """Some libraries write their table twice. Each must be of a known format, and the first holds."""
    schemes = []
    for place, default, table in _quantisation_tables(folder):
        is_bitsandbytes = table.get("load_in_4bit") or table.get("load_in_8bit")
        default = "modelopt" if "quant_algo" in table else "bitsandbytes" if is_bitsandbytes else default
        method = str(table.get("quant_method") or default or "an unnamed method")
        try:
            schemes += [] if _is_for_the_cache_alone(table) else [read_scheme(method.lower(), table)]
        except Unbuilt as unbuilt:
            raise SetupError(
                f"{name} is quantised with {_describe(method, table)}, says {place}, and {unbuilt} not built; "
                "use a checkpoint in 16 bits, FP8 or INT4"
            ) from None
    return schemes[0] if schemes else None


def _quantisation_tables(folder: Path) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    for config in config_tables(optional_table(folder / "config.json")):
        for key, method in _QUANTISATION_KEYS.items():
            if table := config.get(key):
                yield f"{key} in config.json", method, table if isinstance(table, dict) else {"quant_method": table}
    for file, method in _QUANTISATION_FILES.items():
        if table := optional_table(folder / file):
            yield file, method, table.get("quantization") or table


def _is_for_the_cache_alone(table: dict[str, Any]) -> bool:
    """Such a checkpoint has plain weights, and scales for a KV cache that we keep unquantised."""
    of_weights = ("quant_algo", "config_groups", "sparsity_config", "transform_config")
    has_cache_scales = table.get("kv_cache_quant_algo") or table.get("kv_cache_scheme")
    return bool(has_cache_scales) and not any(map(table.get, of_weights))


def _describe(method: str, table: dict[str, Any]) -> str:
    """Such as `awq (4 bits)` or `modelopt (FP8, NVFP4)`."""
    groups = [group for key in ("config_groups", "quantized_layers") for group in _tables_in(table.get(key))]
    parts = [table, *groups, *(weights for group in groups for weights in _tables_in(group, "weights"))]
    details = [part[key] for part in parts for key in ("quant_algo", "format", "fmt") if part.get(key)]
    details += [f"{part[key]} bits" for part in parts for key in ("bits", "w_bit", "num_bits") if part.get(key)]
    return f"{method} ({', '.join(dict.fromkeys(map(str, details)))})" if details else method


def _tables_in(table: object, only: str | None = None) -> list[dict[str, Any]]:
    items = table.items() if isinstance(table, dict) else ()
    return [value for key, value in items if isinstance(value, dict) and only in (None, key)]
