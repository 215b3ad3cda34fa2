"""The three designs of a head's module. Each pairs a hidden state with the next token's embedding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import LayerCache, Layout, Linear, Stream
from draftline.models.families import llama
from draftline.models.heads.eagle_config import EagleConfig
from draftline.models.layer import Layer
from draftline.models.mixers.attention import Attention
from draftline.models.mixers.latent_attention import LatentAttention
from draftline.models.weights.loader import WeightLoader


class _Block(NamedTuple):
    enter: Callable[[torch.Tensor, torch.Tensor], Stream]
    """Makes the layer's input from the embeddings and the hidden states."""
    layer: Layer


class Module(ABC):
    """Its methods take a layout and a cache for each layer."""

    _blocks: list[_Block]

    def forward(
        self, embedded: torch.Tensor, hidden: torch.Tensor, layouts: Sequence[Layout], caches: Sequence[LayerCache]
    ) -> torch.Tensor:
        """The last layer's output, in float32."""
        stream = self._enter_last(embedded, hidden, layouts, caches)
        return self._blocks[-1].layer.forward(stream, layouts[-1], caches[-1], None).residual

    def remember(
        self, embedded: torch.Tensor, hidden: torch.Tensor, layouts: Sequence[Layout], caches: Sequence[LayerCache]
    ) -> None:
        """Fills the caches as `forward` does, for half the last layer's work."""
        stream = self._enter_last(embedded, hidden, layouts, caches)
        mixer = self._blocks[-1].layer.mixer
        assert isinstance(mixer, Attention | LatentAttention)
        mixer.remember(stream, layouts[-1], caches[-1])

    @abstractmethod
    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden states for the next step, and those that the logits are read from."""

    def _enter_last(
        self, embedded: torch.Tensor, hidden: torch.Tensor, layouts: Sequence[Layout], caches: Sequence[LayerCache]
    ) -> Stream:
        for (enter, layer), layout, cache in zip(self._blocks[:-1], layouts[:-1], caches[:-1], strict=True):
            hidden = layer.forward(enter(embedded, hidden), layout, cache, None).residual
        return self._blocks[-1].enter(embedded, hidden)


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    output_norm: str
    hidden_first: bool = False


class MtpModule(Module):
    def __init__(
        self,
        loader: WeightLoader,
        prefix: str,
        layer_prefix: str,
        names: MtpNames,
        load_layer: Callable[[WeightLoader, str], Layer],
    ) -> None:
        width = loader.config.hidden_size
        self._norms = loader.norm(prefix + names.embedding_norm), loader.norm(prefix + names.hidden_norm)
        weight, bias = loader.dense(prefix + names.projection, width, 2 * width)[:2]
        self._projection = Linear(weight.roll(width, dims=1) if names.hidden_first else weight, bias)
        self._input_norm = loader.norm(f"{layer_prefix}input_layernorm")
        self._blocks = [_Block(self._enter, load_layer(loader, layer_prefix))]
        self._output_norm = loader.norm(prefix + names.output_norm)
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        return self._kernels.project_pair(embedded, hidden, self._norms, self._projection, self._input_norm)

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self._kernels.rms_norm(output, self._output_norm, self._dtype)
        return normed, normed


class EagleModule(Module):
    def __init__(self, loader: WeightLoader, prefix: str, config: EagleConfig) -> None:
        self._projection = loader.dense("fc", config.hidden_size, 2 * config.hidden_size)
        self._blocks = [_Block(self._enter, llama.load_layer(loader, prefix, rotary_size=config.rotary_size))]
        self._blocks += [_ordinary_block(loader, later, config) for later in _later_prefixes(config)]
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype

    def _enter(self, embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        return self._kernels.project_pair(embedded, hidden, None, self._projection, None)

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        narrowed = output.to(self._dtype)
        return narrowed, narrowed


class Eagle3Module(Module):
    def __init__(self, loader: WeightLoader, prefix: str, config: EagleConfig) -> None:
        self._blocks = [_pairing_block(loader, prefix, config)]
        for later in _later_prefixes(config):
            pairs = loader.has(f"{later}hidden_norm.weight")  # Only DeepSpec's later layers read the embedding too.
            self._blocks.append((_pairing_block if pairs else _ordinary_block)(loader, later, config))
        self._output_norm, self._carries_normed = loader.norm("norm"), config.norm_output
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self._kernels.rms_norm(output, self._output_norm, self._dtype)
        return normed if self._carries_normed else output, normed


def _later_prefixes(config: EagleConfig) -> list[str]:
    return [f"layers.{index}." for index in range(1, config.num_hidden_layers)]


def _ordinary_block(loader: WeightLoader, prefix: str, config: EagleConfig) -> _Block:
    kernels, dtype, norm = kernels_for(loader.device), loader.dtype, loader.norm(f"{prefix}input_layernorm")
    layer = llama.load_layer(loader, prefix, rotary_size=config.rotary_size)
    return _Block(lambda _, hidden: kernels.enter(hidden, norm, dtype), layer)


def _pairing_block(loader: WeightLoader, prefix: str, config: EagleConfig) -> _Block:
    """Attention reads the embedding beside the hidden state; the residual stream starts from the latter."""
    kernels, dtype = kernels_for(loader.device), loader.dtype
    norms = loader.norm(f"{prefix}input_layernorm"), loader.norm(f"{prefix}hidden_norm")
    residual_norm = norms[1] if config.norm_before_residual else None

    def enter(embedded: torch.Tensor, hidden: torch.Tensor) -> Stream:
        stream = kernels.enter(kernels.rms_norm(hidden, residual_norm, hidden.dtype), None, dtype)
        return stream._replace(values=kernels.norm_pair(embedded, hidden, norms))

    layer = llama.load_layer(loader, prefix, input_size=2 * config.hidden_size, rotary_size=config.rotary_size)
    return _Block(enter, layer)
