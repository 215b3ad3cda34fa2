"""Renders a model's `config.pbtxt`."""

from collections.abc import Iterable, Iterator

from draftline.serving.protocol.catalog import MAX_BATCH_SIZE, Model, Step
from draftline_client.tensors import Tensor


def render_config(model: Model) -> str:
    lines = [
        "# Written by `python -m draftline.serving.generated`; do not edit.",
        f'name: "{model.name}"',
        'platform: "ensemble"' if model.steps else 'backend: "python"',
        f"max_batch_size: {MAX_BATCH_SIZE if model.batched else 0}",
    ]
    if model.decoupled:
        lines.append("model_transaction_policy { decoupled: true }")
        # Each `execute` waits for the GIL and for Triton's reply, so requests that have piled up share one.
        lines.append("dynamic_batching {}")
    if not model.steps:
        # One process whatever the GPU count: the settings choose devices.
        lines.append("instance_group { kind: KIND_CPU count: 1 }")
    if model.takes_gpu_tensors:
        lines.append('parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }')
    for name, fields in _tensor_fields(model.inputs):
        lines.append(f"input {{ {fields}{'' if name in model.required else ' optional: true'} }}")
    lines += [f"output {{ {fields} }}" for _, fields in _tensor_fields(model.outputs)]
    if model.steps:
        lines += ["ensemble_scheduling {", *(line for step in model.steps for line in _step(step)), "}"]
    return "\n".join(lines) + "\n"


def _tensor_fields(tensors: Iterable[Tensor]) -> Iterator[tuple[str, str]]:
    for tensor in tensors:
        datatype = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        for name in tensor.names:
            yield name, f'name: "{name}" data_type: TYPE_{datatype} dims: {tensor.shape}'


def _step(step: Step) -> Iterator[str]:
    yield "  step {"
    yield f'    model_name: "{step.model}"'
    yield "    model_version: -1"
    for kind, names in (("input_map", step.inputs), ("output_map", step.outputs)):
        for key, value in names.items():
            yield f'    {kind} {{ key: "{key}" value: "{value}" }}'
    yield "  }"
