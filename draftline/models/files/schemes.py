"""Reads how a checkpoint is quantised from the table that its library wrote. Loads no torch."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

_ALWAYS_PLAIN = re.compile(r"(embed_tokens|head|(eh|input|kv_b)_proj|fc|[._]gate|router(\.\w+)?|conv1d)$")
"""Our decoder takes these as plain matrices, and expands any that a checkpoint has quantised."""
_MODEL_PREFIX = re.compile(r"^((model|language_model)\.)+")
_SMALLEST_GROUP = 32


class Unbuilt(Exception):
    """Says which part of a table is not built."""


class Format(NamedTuple):
    bits: int
    """8 is FP8, and 4 is INT4."""
    group: int | None = None
    """How many inputs share a scale; None is all."""
    block_rows: int = 1
    """How many outputs do."""
    has_zeros: bool = False


class Scheme(NamedTuple):
    """Stored tensors tell for themselves whether they are quantised. The rules are for when there are none."""

    method: str
    rules: Sequence[tuple[Sequence[str], Format | None]]
    """Patterns of modules, and their format. The first that matches holds."""
    zero_offset: int = 0
    """GPTQ stores its zero points less 1."""

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(form for _, form in self.rules if form))

    def format_of(self, module: str) -> Format | None:
        """For a projection within the language model, such as `layers.0.mlp.up_proj`."""
        if _ALWAYS_PLAIN.search(module):
            return None
        module = re.sub(r"experts\.(gate|down)_(up_)?proj$", r"experts.0.\1_proj", module)  # Tables know no stacks.
        return next((form for patterns, form in self.rules if any(_matches(p, module) for p in patterns)), None)

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys("FP8" if form.bits == 8 else "INT4" for form in self.formats))


_EVERY = ["*"]
FP8_AT_LOAD = Scheme("fp8", [(["in_proj_a", "in_proj_b"], None), (_EVERY, Format(8))])
"""A DeltaNet's rates stay in 16 bits, as in Qwen's own FP8 checkpoints."""


def read_scheme(method: str, table: dict[str, Any]) -> Scheme:
    if method not in _READERS:
        raise Unbuilt("that method is")
    try:
        scheme = _READERS[method](table)
        for patterns, _ in scheme.rules:
            for pattern in patterns:
                _matches(pattern, "")
    except (TypeError, ValueError, KeyError, AttributeError, re.error) as error:
        raise Unbuilt(f"a table of this form ({type(error).__name__}: {error}) is") from error
    if not scheme.formats:
        raise Unbuilt("a table that names no format of weights is")
    return scheme


def _matches(pattern: str, module: str) -> bool:
    """Libraries list regular expressions, globs, classes, and whole or partial names under any prefix."""
    if pattern.startswith("re:"):
        return any(re.match(pattern[3:], prefix + module) for prefix in ("model.", "model.language_model."))
    return pattern == "Linear" or fnmatchcase(f".{module}.", f"*.{_MODEL_PREFIX.sub('', pattern)}.*")


def _require(key: str, value: object, *built: object) -> None:
    if value not in built:
        raise Unbuilt(f"{key} {value!r} is")


def _group(size: int | None) -> int | None:
    if size is not None and size != -1 and (size <= 0 or size % _SMALLEST_GROUP):
        raise Unbuilt(f"a group of {size} inputs, which is no multiple of {_SMALLEST_GROUP}, is")
    return None if size == -1 else size


def _blocks(size: Sequence[int] | None) -> Format:
    rows, columns = size or (1, None)
    if rows <= 0:
        raise Unbuilt(f"a block of {rows} outputs is")
    return Format(8, _group(columns), rows)


def _excluded(table: dict[str, Any]) -> tuple[list[str], None]:
    keys = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
    return [pattern for key in keys for pattern in table.get(key) or ()], None


def _fp8(table: dict[str, Any]) -> Scheme:
    _require("fmt", table.get("fmt"), None, "e4m3", "float8_e4m3fn")
    return Scheme("fp8", [_excluded(table), (_EVERY, _blocks(table.get("weight_block_size")))])


def _modelopt(table: dict[str, Any]) -> Scheme:
    formats = {"FP8": Format(8), "FP8_PER_CHANNEL_PER_TOKEN": Format(8), "FP8_PB_WO": Format(8, 128, 128)}
    layers = table["quantized_layers"] if table.get("quant_algo") == "MIXED_PRECISION" else {"*": table}
    modules: dict[str, list[str]] = {}
    for module, layer in layers.items():
        _require("quant_algo", algorithm := str(layer.get("quant_algo")), *formats)
        modules.setdefault(algorithm, []).append(module)
    return Scheme("modelopt", [_excluded(table), *((names, formats[key]) for key, names in modules.items())])


def _compressed_tensors(table: dict[str, Any]) -> Scheme:
    _require("the sparse format", (table.get("sparsity_config") or {}).get("format"), None, "dense")
    if table.get("transform_config"):
        raise Unbuilt("transform_config is")
    rules: list[tuple[Sequence[str], Format | None]] = []
    for group in (table.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            stored_as = group.get("format") or table.get("format")
            rules.append((group.get("targets") or _EVERY, _compressed_format(weights, stored_as)))
    rules.sort(key=lambda rule: "Linear" in rule[0])  # A name goes before a class.
    return Scheme("compressed-tensors", [_excluded(table), *rules])


def _compressed_format(weights: dict[str, Any], stored_as: str | None) -> Format:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits')}"
    _require("the type", kind, "float8", "int4")
    _require("actorder", weights.get("actorder"), None, False, "weight", "static")
    is_symmetric, group = weights.get("symmetric", True), _group(weights.get("group_size"))
    if kind == "int4":
        _require("format", stored_as, "pack-quantized")
        _require("for INT4 the strategy", weights.get("strategy"), None, "group", "channel")
        return Format(4, group, has_zeros=not is_symmetric)
    _require("format", stored_as, "float-quantized", "naive-quantized")
    _require("for FP8 symmetric", is_symmetric, True)
    return _blocks(weights.get("block_structure")) if weights.get("strategy") == "block" else Format(8, group)


def _awq(table: dict[str, Any]) -> Scheme:
    _require("bits", table.get("bits", table.get("w_bit")), 4)
    _require("version", str(table.get("version") or table.get("format") or "gemm").lower(), "gemm")
    _require("zero_point", table.get("zero_point", True), True)
    group = _group(table.get("group_size", table.get("q_group_size", 128)))
    return Scheme("awq", [_excluded(table), (_EVERY, Format(4, group, has_zeros=True))])


def _gptq(table: dict[str, Any]) -> Scheme:
    stored_as = "marlin" if table.get("is_marlin_format") else table.get("checkpoint_format") or table.get("format")
    _require("checkpoint_format", stored_as, None, "gptq", "gptq_v2")
    _require("pack_dtype", table.get("pack_dtype"), None, "int32")
    rules: list[tuple[Sequence[str], Format | None]] = [_excluded(table)]
    for pattern, changes in (table.get("dynamic") or {}).items():
        form = None if pattern.startswith("-:") else _gptq_format(table | changes)
        rules.append(([f"re:{re.sub(r'^[+-]:', '', pattern)}"], form))
    return Scheme("gptq", [*rules, (_EVERY, _gptq_format(table))], zero_offset=int(stored_as != "gptq_v2"))


def _gptq_format(table: dict[str, Any]) -> Format:
    _require("bits", table.get("bits"), 4)
    group = _group(table.get("group_size", -1))
    if group and not table.get("static_groups"):  # Otherwise the order leaves no trace.
        _require("desc_act", table.get("desc_act"), None, False)
    return Format(4, group, has_zeros=not table.get("sym", True))


_READERS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
