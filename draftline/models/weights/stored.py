"""Quantised modules as checkpoints store them. Each stands in for its tensors, under the name of a plain weight."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from draftline.devices import dtype_name
from draftline.errors import SetupError
from draftline.kernels.packing import SYMMETRIC_ZERO, WHOLE_ROW, Codes
from draftline.models.files.schemes import Scheme

_MARKS = re.compile(r"(.*\.)(qweight|weight_packed|(weight|gate_up_proj|down_proj)_scale(?:_inv)?)")
_ACTIVATION_PARTS = ("input_scale", "input_zero_point", "activation_scale")
"""Of no use, since activations stay in 16 bits."""
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble that holds each of a word's outputs."""


@dataclass(frozen=True)
class StoredModule:
    label: str
    scheme: Scheme
    parts: Mapping[str, tuple[Any, str]]
    """The open file and the name of each tensor, by its role."""
    rows: torch.Tensor | None = None
    """The outputs that are meant, where several projections are stored as one."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the plain weight."""
        shape = self._stored_shape()
        return shape if self.rows is None else (len(self.rows), *shape[1:])

    @property
    def bits(self) -> int:
        return 8 if "weight" in self.parts else 4

    def get_tensor(self, _name: str = "") -> torch.Tensor:
        """Expanded, for whatever needs a plain matrix. A file has this method too."""
        return self.codes(torch.device("cpu")).expanded().reshape(self.shape)

    def codes(self, device: torch.device, is_transposed: bool = False) -> Codes:
        """The matrices of a stack come one after another. `is_transposed` is for a stack stored as [in, out]."""
        matrix = self._fp8(device, is_transposed) if self.bits == 8 else self._int4(device)
        if not (matrix.scales.abs() < 255).all():  # More would overflow in the kernels.
            raise SetupError(f"{self.label} has a scale of {matrix.scales.abs().max():g}, which no real weight has")
        if self.rows is None:
            return matrix
        (codes, bits, scales, group, zeros), rows = matrix, self.rows.to(device)
        return Codes(codes[rows], bits, scales[rows], group, None if zeros is None else zeros[rows])

    def _tensor(
        self, role: str, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        if role not in self.parts:
            raise SetupError(f"{self.label} lacks its {role}; it has {', '.join(self.parts)}")
        file, name = self.parts[role]
        tensor = file[name] if isinstance(file, dict) else file.get_tensor(name)
        if dtype not in (None, tensor.dtype):
            actual, expected = map(dtype_name, (tensor.dtype, dtype))
            raise SetupError(f"{name} is {actual}, but {self.scheme.method} stores {expected}")
        if role in ("weight", "qweight") and tensor.ndim != (2 if name.endswith("weight") else 3):
            raise SetupError(f"{name} has shape {list(tensor.shape)}, which is not that of a projection")
        if shape not in (None, tuple(tensor.shape)):
            raise SetupError(f"{name} has shape {list(tensor.shape)}, expected {list(shape or ())}")
        return tensor

    def _stored_shape(self) -> tuple[int, ...]:
        if self.bits == 8:
            return tuple(self._tensor("weight").shape)
        if "weight_packed" in self.parts:
            return tuple(self._tensor("weight_shape", (2,)).tolist())
        first, last = self._tensor("qweight").shape
        return (8 * last, first) if self.scheme.method == "awq" else (last, 8 * first)

    def _fp8(self, device: torch.device, is_transposed: bool) -> Codes:
        codes = self._tensor("weight", dtype=torch.float8_e4m3fn).view(torch.uint8).to(device)
        scales = self._tensor("scale").to(device).float()
        if scales.ndim == 4:  # modelopt's blocks.
            scales = scales.squeeze((1, 3))
        if is_transposed:
            codes, scales = codes.mT, scales.mT if scales.ndim == 3 else scales
        if "weight_zero_point" in self.parts and self._tensor("weight_zero_point").float().any():
            raise SetupError(f"{self.label} has zero points, which are not built for FP8")
        *stack, outputs, inputs = codes.shape
        blocks = [(outputs, WHOLE_ROW), (1, WHOLE_ROW)]
        blocks += [(form.block_rows, form.group) for form in self.scheme.formats if form.group]
        for rows, group in blocks:
            shape = (*stack, -(-outputs // rows), -(-inputs // group))
            if _without_ones(scales.shape) == _without_ones(shape):
                scales = scales.reshape(shape).repeat_interleave(rows, dim=-2)[..., :outputs, :]
                return Codes(codes.flatten(0, -2), 8, scales.flatten(0, -2), group)
        raise self._misfit(scales)

    def _int4(self, device: torch.device) -> Codes:
        outputs, inputs = self._stored_shape()
        scales = self._tensor("scale").to(device).float()

        def words(role: str, *shape: int) -> torch.Tensor:
            return self._tensor(role, shape, torch.int32).to(device)

        if "weight_packed" in self.parts:
            group = self._group(scales, outputs, inputs)
            codes, zeros = _nibbles(words("weight_packed", outputs, -(-inputs // 8)))[:, :inputs], None
            is_symmetric = any(form.bits == 4 and not form.has_zeros for form in self.scheme.formats)
            if "weight_zero_point" in self.parts or not is_symmetric:
                zeros = _nibbles(words("weight_zero_point", -(-outputs // 8), scales.shape[1]).T).T[:outputs]
        else:
            scales = scales.t()
            group = self._group(scales, outputs, inputs)
            zeros = words("qzeros", scales.shape[1], outputs // 8)
            if self.scheme.method == "awq":
                codes, zeros = (
                    _nibbles(part).unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1).T
                    for part in (words("qweight", inputs, outputs // 8), zeros)
                )
            else:  # The offset was taken from whole words, so that a zero point of 0 borrowed from its neighbour.
                codes = _nibbles(words("qweight", inputs // 8, outputs).T)
                zeros = _nibbles(zeros + 0x11111111 * self.scheme.zero_offset).T
        if "g_idx" in self.parts and not torch.equal(self._tensor("g_idx").long(), torch.arange(inputs) // group):
            raise SetupError(f"{self.label} scatters its groups (desc_act, or actorder group), which is not built")
        return Codes(codes, 4, scales, group, None if zeros is None or (zeros == SYMMETRIC_ZERO).all() else zeros)

    def _group(self, scales: torch.Tensor, outputs: int, inputs: int) -> int:
        for group in (WHOLE_ROW, *(form.group for form in self.scheme.formats if form.group)):
            if scales.shape == (outputs, -(-inputs // group)):
                return group
        raise self._misfit(scales)

    def _misfit(self, scales: torch.Tensor) -> SetupError:
        return SetupError(
            f"{self.label} has shape {list(self._stored_shape())} and scales of shape {list(scales.shape)}, "
            "which fit no group or block that its quantization_config names"
        )


def with_stored_modules(files: dict[str, Any], scheme: Scheme) -> dict[str, Any]:
    """`files` gives the file of each tensor. Whatever is no known part of a module stays, and will be missed."""
    files = dict(files)
    for prefix, mark, stem in [match.groups() for name in files if (match := _MARKS.fullmatch(name))]:
        if mark == "qweight" and scheme.method in ("awq", "gptq"):
            names = {"qweight": mark, "scale": "scales", "qzeros": "qzeros", "g_idx": "g_idx"}
        elif mark == "weight_packed":
            names = {role: role for role in (mark, "weight_shape", "weight_zero_point")}
            names |= {"scale": "weight_scale", "g_idx": "weight_g_idx"}
        elif stem and prefix + stem in files and not isinstance(files[prefix + stem], StoredModule):
            names = {"weight": stem, "scale": mark, "weight_zero_point": f"{stem}_zero_point"}
        else:
            continue
        names |= {role: role if stem in (None, "weight") else f"{stem}_{role}" for role in _ACTIVATION_PARTS}
        parts = {
            role: (files.pop(prefix + name), prefix + name) for role, name in names.items() if prefix + name in files
        }
        key = prefix + (stem or "weight")
        if key in files:
            raise SetupError(f"{key} is stored both plain and quantised")
        files[key] = StoredModule(key, scheme, parts)
    return files


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Eight for each word of a row, from the lowest."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(words), -1)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
