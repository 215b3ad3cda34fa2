"""Turns keyword arguments into the protocol's input tensors."""

import difflib
import json
import operator
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from draftline_client.errors import InvalidRequestError
from draftline_client.images import image_values
from draftline_client.options import Options, PromptOptions
from draftline_client.tensors import DTYPES, INPUTS, Tensor

Arrays = dict[str, np.ndarray]

_GUIDES = {
    "json": "json",
    "json_schema": "json_schema",
    "regex": "regex",
    "grammar": "ebnf_grammar",
    "choice": "choice",
}
_AS_JSON = frozenset({"messages", "tools", "chat_template_kwargs"})
_BIASES = {
    "logit_bias": ("logit_bias_ids", "logit_bias_weights"),
    "word_bias": ("embedding_bias_words", "embedding_bias_weights"),
}
_EMBEDS_BY_DTYPE = {"float16": "input_embeds_fp16", "bfloat16": "input_embeds_bf16"}


def prompt_inputs(prompt: str | None, options: Mapping[str, Any]) -> Arrays:
    values = _prompt_values(prompt, options)
    for name in (values.keys() & Options.__annotations__.keys()) - PromptOptions.__annotations__.keys():
        raise TypeError(f"{name} is an option of generate and stream; encode and tokenize take only the prompt")
    return as_tensors(values)


def generation_inputs(prompt: str | None, options: Mapping[str, Any], stream: bool) -> Arrays:
    values = _prompt_values(prompt, options)
    _settle_sampling(values)
    _settle_guide(values)
    values.pop("return_cached_tokens", None)  # It only names an output.
    if not isinstance(request_id := values.pop("request_id", ""), str):  # It travels beside the tensors.
        raise InvalidRequestError(f"request_id must be a string, got {type(request_id).__name__}")
    if values.pop("ignore_eos", False):
        values["end_id"] = -1
    for option, name in (("stop_ids", "stop_words_list"), ("bad_ids", "bad_words_list")):
        if runs := _runs(values.pop(option, ()), option):
            values[name] = word_list(runs)
    for option, (keys, weights) in _BIASES.items():
        if bias := values.pop(option, None):
            if not isinstance(bias, Mapping):
                raise InvalidRequestError(f"{option} must be a dict of biases, got {type(bias).__name__}")
            values |= {keys: list(bias), weights: list(bias.values())}
    values["exclude_input_in_output"] = not values.pop("echo", False)
    values |= {"stream": stream, "accumulate_tokens": False, "return_num_input_tokens": True}
    if values.keys() & {"num_return_sequences", "beam_width"}:  # Their answers may come padded.
        values["return_num_output_tokens"] = True
    return as_tensors(values)


def word_list(runs: Sequence[Sequence[int]]) -> np.ndarray:
    """Row 0 joins the runs of ids; row 1 holds each run's end, padded with -1."""
    runs = [run for run in runs if len(run)]
    ids = [id_ for run in runs for id_ in run]
    ends = list(accumulate(map(len, runs)))
    return np.array([ids, ends + [-1] * (len(ids) - len(ends))], dtype=np.int64).reshape(2, -1)


def _runs(given: Any, option: str) -> list[list[int]]:
    try:
        return [[operator.index(id_) for id_ in run] for run in given]
    except TypeError as error:
        raise InvalidRequestError(f"{option} must be lists of ids, such as [[5, 6], [9]]; got {given!r:.60}") from error


def _prompt_values(prompt: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options.keys() - Options.__annotations__.keys():
        nearest = difflib.get_close_matches(name, Options.__annotations__, n=1, cutoff=0)[0]
        raise TypeError(f"unknown option {name!r}; did you mean {nearest!r}?")
    values = {name: value for name, value in {"text_input": prompt, **options}.items() if value is not None}
    for name in _AS_JSON & values.keys():
        values[name] = _json(values[name], name)
    if not isinstance(values.get("tool_choice", ""), str):
        values["tool_choice"] = _json(values["tool_choice"], "tool_choice")
    if "images" in values:
        values |= image_values(values.pop("images"))
    dtype = str(getattr(values.get("input_embeds"), "dtype", "")).removeprefix("torch.")
    if dtype in _EMBEDS_BY_DTYPE:
        values[_EMBEDS_BY_DTYPE[dtype]] = values.pop("input_embeds")
    return values


def _settle_sampling(values: dict[str, Any]) -> None:
    """On the wire a temperature alone stays greedy, and the seed is 0. Here neither holds."""
    is_greedy = isinstance(temperature := values.get("temperature"), int | float) and temperature == 0
    if values.keys() & {"temperature", "top_k", "top_p", "min_p"} and not is_greedy:
        values.setdefault("top_p", 1.0)
        values.setdefault("seed", secrets.randbits(63))


def _settle_guide(values: dict[str, Any]) -> None:
    guides = {option: values.pop(option) for option in _GUIDES if option in values}
    guides = {option: guide for option, guide in guides.items() if guide is not False}
    if len(guides) > 1:
        raise InvalidRequestError(f"give one guide at most, got {' and '.join(guides)}")
    if "strict" in values:
        values["guided_decoding_strict"] = values.pop("strict")
    for option, guide in guides.items():
        if option == "json" and isinstance(guide, Mapping):
            option = "json_schema"
        values["guided_decoding_guide_type"] = _GUIDES[option]
        if option != "json":
            values["guided_decoding_guide"] = guide if isinstance(guide, str) else _json(guide, option)


def _json(value: Any, name: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} must be plain JSON values: {error}") from error


def as_tensors(values: Mapping[str, Any]) -> Arrays:
    return {
        name: _number_tensor(name, value) if type(value) in (bool, int, float) else _as_tensor(INPUTS[name], value)
        for name, value in values.items()
    }


@lru_cache(maxsize=256, typed=True)
def _number_tensor(name: str, value: float) -> np.ndarray:
    """Most requests repeat the same few numbers."""
    array = _as_tensor(INPUTS[name], value)
    array.flags.writeable = False
    return array


def _as_tensor(tensor: Tensor, value: Any) -> np.ndarray:
    array = _strings(tensor, value) if tensor.datatype == "BYTES" else _numbers(tensor, value)
    rank = len(tensor.shape)
    if array.ndim == 0 and rank == 1:
        array = array[None]
    elif array.ndim == rank + 1 and len(array) == 1:
        array = array[0]
    wanted = tensor.shape
    if array.ndim != rank or any(size not in (-1, got) for size, got in zip(wanted, array.shape, strict=True)):
        raise InvalidRequestError(
            f"{tensor.name} must have shape [{', '.join(tensor.dims.split())}], got {list(array.shape)}"
        )
    return np.ascontiguousarray(array[None])


def _strings(tensor: Tensor, value: Any) -> np.ndarray:
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(item, str | bytes):
            raise InvalidRequestError(f"{tensor.name} must hold text, got {type(item).__name__}")
    encoded = [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in items]
    return np.array(encoded, dtype=object)


def _numbers(tensor: Tensor, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = _from_torch(value.detach().cpu(), tensor.datatype)
    if tensor.datatype == "BF16":
        return value.view(np.uint16)
    dtype = np.dtype(DTYPES[tensor.datatype])
    try:
        array = np.asarray(value)
        converted = array.astype(dtype, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"{tensor.name} must hold {tensor.datatype} numbers: {error}") from error
    if dtype.kind in "iu" and array.dtype.kind in "SU":
        raise InvalidRequestError(f"{tensor.name} must hold {tensor.datatype} integers, got the text {value!r:.60}")
    if dtype.kind in "iu" and converted is not array and (changed := converted != array).any():
        found = array[changed].flat[0]
        raise InvalidRequestError(f"{tensor.name} must hold {tensor.datatype} integers, got {found!r}")
    return converted


def _from_torch(value: Any, datatype: str) -> np.ndarray:
    if "bfloat16" not in str(value.dtype):
        return value.numpy()
    floats = value.float().contiguous().numpy()
    # A bfloat16 is the upper half of the float32 with the same value.
    return (floats.view(np.uint32) >> 16).astype(np.uint16) if datatype == "BF16" else floats
