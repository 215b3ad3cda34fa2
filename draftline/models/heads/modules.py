"""The three designs of a head's module. Each pairs a hidden row with the next token's embedding."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import LayerCache, Layout, Linear, Norm, Stream
from draftline.models.block import Block, Weights


class Module(ABC):
    _block: Block

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, layout: Layout, cache: LayerCache) -> torch.Tensor:
        """The decoder layer's output, in float32."""
        return self._block.forward(self._enter(embedded, hidden), layout, cache, None).residual

    def remember(self, embedded: torch.Tensor, hidden: torch.Tensor, layout: Layout, cache: LayerCache) -> None:
        """Fills the cache as `forward` does, for half the work."""
        self._block.remember(self._enter(embedded, hidden), layout, cache)

    @abstractmethod
    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden rows for the next step, and the rows that the logits are read from."""

    @abstractmethod
    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream: ...


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    output_norm: str
    hidden_first: bool = False


class MtpModule(Module):
    def __init__(self, weights: Weights, prefix: str, block_prefix: str, names: MtpNames) -> None:
        width = weights.config.hidden_size
        self._norms = weights.norm(prefix + names.embedding_norm), weights.norm(prefix + names.hidden_norm)
        weight, bias = weights.linear(prefix + names.projection, width, 2 * width)
        self._projection = Linear(weight.roll(width, dims=1) if names.hidden_first else weight, bias)
        self._input_norm = weights.norm(f"{block_prefix}input_layernorm")
        self._block = Block(weights, block_prefix)
        self._output_norm = weights.norm(prefix + names.output_norm)
        self._kernels, self._dtype = kernels_for(weights.device), weights.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        return self._kernels.project_pair(embedded, hidden, self._norms, self._projection, self._input_norm)

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self._kernels.rms_norm(output, self._output_norm, self._dtype)
        return normed, normed


class EagleModule(Module):
    def __init__(self, weights: Weights, prefix: str) -> None:
        width = weights.config.hidden_size
        self._projection = weights.linear("fc", width, 2 * width)
        self._block = Block(weights, prefix)
        self._kernels, self._dtype = kernels_for(weights.device), weights.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        return self._kernels.project_pair(embedded, hidden, None, self._projection, None)

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        narrowed = output.to(self._dtype)
        return narrowed, narrowed


class Eagle3Module(Module):
    def __init__(self, weights: Weights, prefix: str) -> None:
        self._norms = weights.norm(f"{prefix}input_layernorm"), weights.norm(f"{prefix}hidden_norm")
        normed_residual = getattr(weights.config, "norm_before_residual", False)
        self._residual_norm: Norm | None = self._norms[1] if normed_residual else None
        self._block = Block(weights, prefix, input_size=2 * weights.config.hidden_size)
        self._output_norm = weights.norm("norm")
        self._kernels, self._dtype = kernels_for(weights.device), weights.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        kernels = self._kernels
        stream = kernels.enter(kernels.rms_norm(hidden, self._residual_norm, hidden.dtype), None, self._dtype)
        return stream._replace(values=kernels.norm_pair(embedded, hidden, self._norms))

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return output, self._kernels.rms_norm(output, self._output_norm, self._dtype)
