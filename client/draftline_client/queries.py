"""Requests that the orchestrator answers without generating."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from draftline_client.inputs import Arrays, as_tensors, prompt_inputs
from draftline_client.options import Array


class Query(NamedTuple):
    inputs: Arrays
    output: str
    read: Callable[[Any], Any]
    """Takes the output's array."""


def _read_json(array: Any) -> Any:
    return json.loads(array.item())


STATUS = Query(as_tensors({"return_status": True}), "status", _read_json)
MODEL_INFO = Query(as_tensors({"return_model_info": True}), "model_info", _read_json)


def tokenize(prompt: str | None, options: Mapping[str, Any]) -> Query:
    inputs = prompt_inputs(prompt, options) | as_tensors({"tokenize": True})
    return Query(inputs, "output_ids", lambda ids: ids[0, 0].tolist())


def detokenize(ids: Array, skip_special_tokens: bool) -> Query:
    inputs = as_tensors({"detokenize": True, "input_ids": ids, "skip_special_tokens": skip_special_tokens})
    return Query(inputs, "text_output", lambda text: text.item().decode())
