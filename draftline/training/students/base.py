"""A head as it is trained: plain PyTorch, for every anchor of a batch at once. Each design has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from draftline.models.heads.spec import BlockHeadConfig, HeadConfig, HeadTarget
from draftline.models.mixers.attention import head_size_of
from draftline.training.batch import Batch
from draftline.training.options import HeadOptions
from draftline.training.students.initial_head import InitialHead
from draftline.training.target_features import Channels
from draftline.training.teacher import Teacher

_MERGED = {"keys_values": ("self_attn.k_proj", "self_attn.v_proj"), "gate_up": ("mlp.gate_proj", "mlp.up_proj")}
"""Trained as one matrix, stored as two."""


def ahead(values: torch.Tensor, steps: int) -> list[torch.Tensor]:
    """Entry s holds, for each token, the value s places later; zeros follow the last."""
    padded = torch.cat([values, values.new_zeros(steps, *values.shape[1:])])
    return [padded[step : step + len(values)] for step in range(steps + 1)]


class Student(ABC):
    def __init__(self, config: Any, head: HeadOptions, final_gain: torch.Tensor, seed: int) -> None:
        """`config` is of the head's layer, and `final_gain` the target's."""
        self._config, self._head, self._generator = config, head, torch.Generator().manual_seed(seed)
        width = config.hidden_size
        # The final state starts with a straight path in, as each step's output will come back along it.
        weights = {"fuse": self._matrix(width, len(head.feature_layers) * width, 0.5)}
        weights["fuse"][:, -width:] += 0.5 * torch.eye(width)
        weights |= self._first_weights(final_gain.float().cpu())
        self.weights = {name: weight.to(final_gain.device).requires_grad_() for name, weight in weights.items()}

    @abstractmethod
    def inputs(self, teacher: Teacher, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's embedding and row of RoPE, as serving gives them to this design."""

    @abstractmethod
    def unroll(
        self, batch: Batch, features: torch.Tensor, embedded: torch.Tensor, rope_rows: torch.Tensor, steps: int
    ) -> Iterator[torch.Tensor]:
        """Each step's output at every anchor, given that the drafts before it were the answer's tokens."""

    @abstractmethod
    def stored_config(self, target: HeadTarget) -> HeadConfig | BlockHeadConfig: ...

    @abstractmethod
    def _first_weights(self, final_gain: torch.Tensor) -> dict[str, torch.Tensor]: ...

    def tensors(self, channels: Channels) -> dict[str, torch.Tensor]:
        """As a checkpoint has them, with the standardising of the features folded into `fuse`."""
        stored = self._by_stored_name()
        fuse = (stored["fuse.weight"] / channels.spread.flatten()).bfloat16()
        stored |= {"fuse.weight": fuse, "fuse.bias": -fuse.float() @ channels.mean.flatten()}
        return {name: tensor.detach().to("cpu", torch.bfloat16, copy=True) for name, tensor in stored.items()}

    def start_from(self, head: InitialHead, channels: Channels) -> Channels:
        """The inverse of `tensors`. The student has no bias, so the returned means are shifted to stand for it."""
        stored, fuse = self._by_stored_name(), self.weights["fuse"]
        head.refuse_other_tensors([*stored, "fuse.bias"])
        for name, weight in stored.items():
            weight.copy_(head.read(name, tuple(weight.shape)))
        offset = fuse @ channels.mean.flatten()
        if "fuse.bias" in head:
            offset += head.read("fuse.bias", tuple(offset.shape)).to(offset.device)
        wide = fuse.mul_(channels.spread.flatten()).double()
        # The smallest shift that makes up the offset, so that features stay near standard.
        shift = wide.T @ torch.linalg.solve(wide @ wide.T, offset.double())
        return channels._replace(mean=channels.mean - channels.spread * shift.float().view_as(channels.mean))

    def _by_stored_name(self) -> dict[str, torch.Tensor]:
        """Views of the weights."""
        stored: dict[str, torch.Tensor] = {}
        for name, weight in self.weights.items():
            prefix, _, last = name.rpartition(".")
            names = [f"{prefix}.{part}" for part in _MERGED[last]] if last in _MERGED else [name]
            stored |= {f"{each}.weight": part for each, part in zip(names, weight.chunk(len(names)), strict=True)}
        return stored

    def _matrix(self, outputs: int, inputs: int, gain: float = 1.0) -> torch.Tensor:
        return torch.randn(outputs, inputs, generator=self._generator) * gain * inputs**-0.5

    def _layer_matrices(self) -> dict[str, torch.Tensor]:
        config, size = self._config, head_size_of(self._config)
        width, inner = config.hidden_size, self._head.intermediate_size
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        return {
            "self_attn.q_proj": self._matrix(queries, width, 0.7),
            "keys_values": self._matrix(2 * keys, width, 0.7),
            "self_attn.o_proj": self._matrix(width, queries, 0.2),
            "gate_up": self._matrix(2 * inner, width),
            "mlp.down_proj": self._matrix(width, inner, 0.2),
        }
