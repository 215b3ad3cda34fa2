"""Splits a request's tensors into batch entries, and stacks them again. Loads torch only when asked for a tensor."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from draftline.config.limits import Limits
from draftline.errors import InvalidRequest
from draftline_client.tensors import INPUTS

if TYPE_CHECKING:
    import torch

Value = Any
"""A NumPy array, or a torch tensor where NumPy cannot hold it: on a GPU, or in bfloat16."""
Values = dict[str, Value]

_NAMES = {alias: tensor.name for tensor in INPUTS.values() for alias in tensor.aliases}
_DEFAULTS = {tensor.name: tensor.default for tensor in INPUTS.values()}
_LISTS = frozenset(tensor.name for tensor in INPUTS.values() if tensor.dims in ("n", "2 n", "k"))
_LONGEST_LIST = 2**20
"""Above every list's own limit. Those are checked on Python's lists, which take far more time and memory."""


class Entry(dict[str, Value]):
    """One entry of a batch, under the tensors' main names."""

    def scalar(self, name: str) -> Any:
        return self[name].item() if name in self else _DEFAULTS.get(name)

    def text(self, name: str) -> str | None:
        return _decoded(self[name][0], name) if name in self else None

    def bounded_text(self, name: str, limits: Limits) -> str:
        """Empty if it is absent."""
        if (size := len(self.scalar(name) or b"")) > limits.max_prompt_bytes:
            raise InvalidRequest(f"{name} has {size} bytes, above limits.max_prompt_bytes ({limits.max_prompt_bytes})")
        return self.text(name) or ""

    def numbers(self, name: str) -> list[Any]:
        return self[name].tolist() if name in self else []

    def texts(self, name: str) -> list[str]:
        return [_decoded(item, name) for item in self.get(name, ())]

    def tensor(self, name: str) -> "torch.Tensor | None":
        return as_torch(self[name]) if name in self else None


def split_entries(inputs: Mapping[str, Value]) -> list[Entry]:
    """Clients send empty tensors for inputs that they do not use, so those count as absent."""
    entries = [Entry() for _ in range(max(map(len, inputs.values()), default=1))]
    spelled_as: dict[str, str] = {}
    for given_name, value in inputs.items():
        if 0 in value.shape:
            continue
        name = _NAMES.get(given_name, given_name)
        if spelled_as.setdefault(name, given_name) != given_name:
            raise InvalidRequest(f"{spelled_as[name]} and {given_name} are one input; send only one")
        if name in _LISTS and value.shape[-1] > _LONGEST_LIST:
            raise InvalidRequest(f"{name} may have {_LONGEST_LIST} entries, padding included, got {value.shape[-1]}")
        for index, entry in enumerate(entries):
            entry[name] = value[index]
    return entries


def stack_entries(entries: Sequence[Mapping[str, Value]], padding: Mapping[str, Any] | None = None) -> Values:
    """Adds the batch dimension. Short or absent values are padded with zeros, or with `padding[name]`."""
    if len(entries) == 1:
        return {name: value[None] for name, value in entries[0].items() if value is not None}
    names = dict.fromkeys(name for entry in entries for name, value in entry.items() if value is not None)
    return {name: pad([entry.get(name) for entry in entries], (padding or {}).get(name, 0)) for name in names}


def pad(values: Sequence[Value | None], fill: Any) -> np.ndarray:
    arrays = {index: as_numpy(value) for index, value in enumerate(values) if value is not None}
    shape = np.max([array.shape for array in arrays.values()], axis=0).astype(int)
    padded = np.full((len(values), *shape), fill, dtype=next(iter(arrays.values())).dtype)
    for index, array in arrays.items():
        padded[(index, *map(slice, array.shape), ...)] = array
    return padded


def as_numpy(value: Value) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else value.cpu().numpy()


def as_torch(value: Value) -> "torch.Tensor":
    import torch

    if not isinstance(value, np.ndarray):
        return value
    if not value.flags.writeable:
        value = value.copy()
    if value.dtype == np.uint16:  # The client's stand-in for bfloat16.
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def strings(*items: bytes | str) -> np.ndarray:
    return np.array([item.encode() if isinstance(item, str) else item for item in items], dtype=object)


def empty_answer() -> Values:
    return {"text_output": strings(""), "output_ids": np.zeros((1, 1, 0), np.int32)}


def _decoded(data: bytes, name: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        found = data[error.start : error.end]
        raise InvalidRequest(f"{name} must be UTF-8, got {found!r} at byte {error.start}") from error
