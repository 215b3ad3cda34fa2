"""The docs' tables of models, tensors and settings, as Markdown."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from draftline.config import Settings
from draftline.config.section import Section
from draftline.serving.protocol.catalog import MODELS, Model
from draftline_client import tensors
from draftline_client.tensors import Tensor

_INPUT_GROUPS = {
    "The prompt": (*tensors.PROMPT, tensors.FROM_MESSAGES),
    "Chats: tools, reasoning and the template": tensors.CHAT,
    "Images": tensors.IMAGES,
    "Your own rows": tensors.FUSING,
    "Edits to the embedding table": tensors.EDITS,
    "Length and stopping": tensors.STOPPING,
    "Choosing tokens": tensors.SAMPLING,
    "Speculation": tensors.SPECULATION,
    "Adapters": tensors.ADAPTERS,
    "Scheduling and caching": tensors.SCHEDULING,
    "What comes back": tensors.RETURNS,
    "Control (not in `ensemble`)": tensors.CONTROL,
    "Accepted, and not needed": tensors.WITHOUT_EFFECT,
    "Refused": tensors.REFUSED,
}
_OUTPUT_GROUPS = {
    "In every response": tensors.EVERY_RESPONSE,
    "In a sequence's last response": tensors.LAST_RESPONSE,
    "With `tools`, `parse_reasoning` or `thinking_budget`, where there is something to report": tensors.PARSED,
    "With `prompt_logprobs`, in a sequence's first response": tensors.PROMPT_SCORES,
    "On request": tensors.ON_REQUEST,
    "With `return_perf_metrics`": tensors.PERFORMANCE,
}
_STAGES = ("encode", "preprocessing", "vision_encoder", "projector", "embedding_fuser", "postprocessing")


def tables() -> dict[str, str]:
    """By the name of the marker that each one follows."""
    return {
        "models": _table(["Model", "Role"], ([f"`{model.name}`", model.purpose] for model in MODELS.values())),
        "inputs": _sections((title, _tensor_table(group)) for title, group in _INPUT_GROUPS.items()),
        "outputs": _sections((title, _tensor_table(group)) for title, group in _OUTPUT_GROUPS.items()),
        "stages": _sections((f"`{name}`", _stage(MODELS[name])) for name in _STAGES),
        "settings": _sections(_settings_tables(Settings, "")),
    }


def _tensor_table(group: Sequence[Tensor]) -> str:
    def row(tensor: Tensor) -> list[str]:
        shape = ", ".join(tensor.dims.split())
        shape = shape if tensor.name in ("text_output", "OUTPUT") else f"B, {shape}"
        default = "" if tensor.default is None else f". Default: {json.dumps(tensor.default)}"
        return [" or ".join(map(_code, tensor.names)), f"{tensor.datatype} [{shape}]", tensor.meaning + default]

    return _table(["Tensor", "Type, shape", "Meaning"], map(row, group))


def _stage(model: Model) -> str:
    """Lists all names, and describes those that the tables above do not."""
    lines = [
        f"{title}: {', '.join(_code(tensor.name) for tensor in group)}."
        for title, group in (("Inputs", model.inputs), ("Outputs", model.outputs))
    ]
    own = {
        tensor.name: tensor
        for tensor in (*model.inputs, *model.outputs)
        if tensor.name.removeprefix("given_") not in tensors.INPUTS
    }
    return "\n\n".join(lines + [_tensor_table(list(own.values()))] * bool(own))


def _settings_tables(section: type[Section], path: str) -> Iterator[tuple[str, str]]:
    rows, nested = [], []
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        if inner:
            nested.append((inner, f"{path}.{name}".lstrip(".")))
        if field.description:
            default = "unset" if field.default is None else _code(json.dumps(field.default))
            rows.append([_code(name), default, " ".join(field.description.split())])
    yield _code(f"[{path}]") if path else "Top level", _table(["Setting", "Default", "Meaning"], rows)
    for inner, inner_path in nested:
        yield from _settings_tables(inner, inner_path)


def _sections(titled: Iterable[tuple[str, str]]) -> str:
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in titled)


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def _code(text: str) -> str:
    return f"`{text}`"
