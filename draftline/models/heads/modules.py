"""The three designs of a head's module. Each pairs a hidden state with the next token's embedding."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import LayerCache, Layout, Linear, Norm, Stream
from draftline.models.families import llama
from draftline.models.layer import Layer
from draftline.models.weights.loader import WeightLoader


class Module(ABC):
    _layer: Layer

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, layout: Layout, cache: LayerCache) -> torch.Tensor:
        """The decoder layer's output, in float32."""
        return self._layer.forward(self._enter(embedded, hidden), layout, cache, None).residual

    def remember(self, embedded: torch.Tensor, hidden: torch.Tensor, layout: Layout, cache: LayerCache) -> None:
        """Fills the cache as `forward` does, for half the work."""
        self._layer.mixer.remember(self._enter(embedded, hidden), layout, cache)

    @abstractmethod
    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden states for the next step, and those that the logits are read from."""

    @abstractmethod
    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream: ...


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    output_norm: str
    hidden_first: bool = False


class MtpModule(Module):
    def __init__(self, loader: WeightLoader, prefix: str, layer_prefix: str, names: MtpNames) -> None:
        width = loader.config.hidden_size
        self._norms = loader.norm(prefix + names.embedding_norm), loader.norm(prefix + names.hidden_norm)
        weight, bias = loader.dense(prefix + names.projection, width, 2 * width)
        self._projection = Linear(weight.roll(width, dims=1) if names.hidden_first else weight, bias)
        self._input_norm = loader.norm(f"{layer_prefix}input_layernorm")
        self._layer = llama.load_layer(loader, layer_prefix)
        self._output_norm = loader.norm(prefix + names.output_norm)
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        return self._kernels.project_pair(embedded, hidden, self._norms, self._projection, self._input_norm)

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self._kernels.rms_norm(output, self._output_norm, self._dtype)
        return normed, normed


class EagleModule(Module):
    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        width = loader.config.hidden_size
        self._projection = loader.dense("fc", width, 2 * width)
        self._layer = llama.load_layer(loader, prefix)
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        return self._kernels.project_pair(embedded, hidden, None, self._projection, None)

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        narrowed = output.to(self._dtype)
        return narrowed, narrowed


class Eagle3Module(Module):
    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        self._norms = loader.norm(f"{prefix}input_layernorm"), loader.norm(f"{prefix}hidden_norm")
        normed_residual = getattr(loader.config, "norm_before_residual", False)
        self._residual_norm: Norm | None = self._norms[1] if normed_residual else None
        self._layer = llama.load_layer(loader, prefix, input_size=2 * loader.config.hidden_size)
        self._output_norm = loader.norm("norm")
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        kernels = self._kernels
        stream = kernels.enter(kernels.rms_norm(hidden, self._residual_norm, hidden.dtype), None, self._dtype)
        return stream._replace(values=kernels.norm_pair(embedded, hidden, self._norms))

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return output, self._kernels.rms_norm(output, self._output_norm, self._dtype)
