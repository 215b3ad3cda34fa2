"""What crosses BLS in the split placement: a few hundred bytes of JSON. Tensors stay on the batch state."""

import json
from typing import Any, NamedTuple

import numpy as np

from draftline.rounds.batch_config import BatchConfig
from draftline.rounds.spec import RoundSpec

MAIN = "main"
DRAFT_MODEL_ALONE = "draft model alone"
"""The stage in `draft_model` that serves the draft model as a target of its own."""
ASSISTANT = "assistant"
"""The stage in `target_model` of a drafter that reads the target's cache."""
LISTENING = b"+"


class Order(NamedTuple):
    stage: str
    secret: str
    method: str
    argument: Any


class Attachment(NamedTuple):
    """Where a stage finds the batch state, and how many blocks its cache has."""

    config: dict[str, Any]
    device: str
    buffer_handle: str
    buffer_bytes: int
    counters_offset: int
    blocks: tuple[int, ...]


def pack(message: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(message).encode(), dtype=np.uint8)


def unpack(data: np.ndarray) -> Any:
    return json.loads(data.tobytes())


def spec_from(values: list[Any]) -> RoundSpec:
    spec = RoundSpec(*values)
    return spec._replace(scored=spec.scored and (spec.scored[0], spec.scored[1]))


def config_from(values: dict[str, Any]) -> BatchConfig:
    tuples: dict[str, Any] = {
        "feature_layers": tuple(values["feature_layers"]),
        "tree_choices": tuple(map(tuple, values["tree_choices"])),
    }
    return BatchConfig(**values | tuples)
