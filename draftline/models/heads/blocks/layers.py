"""A block drafter's layers. They are Qwen3's, but the keys before the block come from the target's features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import AttentionInputs, LayerCache, Layout, Norm, Stream
from draftline.models.heads.blocks.config import BlockConfig
from draftline.models.mixers.attention import Attention
from draftline.models.mlps.swiglu import SwiGlu
from draftline.models.rope import paired_order
from draftline.models.weights.loader import WeightLoader


class BlockAttention(Attention):
    def __init__(self, loader: WeightLoader, prefix: str, config: BlockConfig, window: int | None) -> None:
        # Its heads are always normed, so a missing gain is an error and not another design.
        normed = replace(loader, has=lambda name: name.endswith("_norm.weight") or loader.has(name))
        super().__init__(normed, prefix, window=window, rotary_size=config.rotary_size)
        size = loader.config.num_key_value_heads * config.head_size
        keys, values = (loader.weight(f"{prefix}{name}_proj", size, config.hidden_size) for name in "kv")
        both = keys.reorder(paired_order(size, config.head_size, config.rotary_size)).join(values)
        self._context_inputs = AttentionInputs(self._kernels.prepare(both.operand), *self._head_norms)

    def remember(self, stream: Stream, layout: Layout, cache: LayerCache) -> None:
        """Leaves out the queries, which are most of the product."""
        self._kernels.project_qkv(stream, self._context_inputs, layout, cache)


class Layers:
    """Its methods take a cache for each layer."""

    def __init__(self, loader: WeightLoader, config: BlockConfig) -> None:
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype
        self._prefixes = prefixes = [f"layers.{index}." for index in range(config.num_hidden_layers)]
        self._mixers = [
            BlockAttention(loader, f"{prefix}self_attn.", config, window)
            for prefix, window in zip(prefixes, config.windows, strict=True)
        ]
        self._mlps = [SwiGlu(loader, f"{prefix}mlp.") for prefix in prefixes]
        self._mixer_norms = [loader.norm(f"{prefix}input_layernorm") for prefix in prefixes]
        self._mlp_norms = [loader.norm(f"{prefix}post_attention_layernorm") for prefix in prefixes]

    def remember(self, context: torch.Tensor, layout: Layout, caches: Sequence[LayerCache]) -> None:
        stream = self._kernels.enter(context, None, self._dtype)
        for mixer, cache in zip(self._mixers, caches, strict=True):
            mixer.remember(stream, layout, cache)

    def forward(self, blocks: torch.Tensor, layouts: Sequence[Layout], caches: Sequence[LayerCache]) -> torch.Tensor:
        """From embeddings, [entries, rows, H], to the last layer's output, float32 [entries * rows, H]."""
        stream = self._kernels.enter(blocks.flatten(0, 1), self._mixer_norms[0], self._dtype)
        for index, next_norm in enumerate([*self._mixer_norms[1:], None]):
            stream = self._mixers[index].forward(stream, layouts[index], caches[index], self._mlp_norms[index])
            stream = self._mlps[index].forward(stream, next_norm, None)
        return stream.residual


class ConvolvedLayers(Layers):
    """DFlash 2's: a short convolution along the block comes before and after each attention and MLP."""

    def __init__(self, loader: WeightLoader, config: BlockConfig) -> None:
        super().__init__(loader, config)
        self._around_mixers = [_Convolutions(loader, f"{prefix}attention_conv.", config) for prefix in self._prefixes]
        self._around_mlps = [_Convolutions(loader, f"{prefix}mlp_conv.", config) for prefix in self._prefixes]

    def forward(self, blocks: torch.Tensor, layouts: Sequence[Layout], caches: Sequence[LayerCache]) -> torch.Tensor:
        residual, rows = blocks.flatten(0, 1).float(), blocks.shape[1]
        # A branch adds to its stream, so with one of zeros it gives its output alone.
        empty = self._kernels.enter(torch.zeros_like(residual), None, self._dtype)
        for index, (mixer, mlp) in enumerate(zip(self._mixers, self._mlps, strict=True)):
            attend = partial(mixer.forward, layout=layouts[index], cache=caches[index], next_norm=None)
            residual = self._around_mixers[index].add(residual, self._mixer_norms[index], attend, empty, rows)
            feed = partial(mlp.forward, next_norm=None, adapters=None)
            residual = self._around_mlps[index].add(residual, self._mlp_norms[index], feed, empty, rows)
        return residual


class _Convolutions:
    def __init__(self, loader: WeightLoader, prefix: str, config: BlockConfig) -> None:
        self._kernels, self._dtype = kernels_for(loader.device), loader.dtype
        taps, width = config.conv_kernel_size, config.hidden_size
        self._base = loader.vector(loader.read(f"{prefix}base_kernel", (2, taps, width)))
        outputs = 2 * taps * width // config.conv_group_size
        self._projection = self._kernels.prepare(loader.dense(f"{prefix}kernel_projection", outputs, width))

    def add(
        self, residual: torch.Tensor, norm: Norm, branch: Callable[[Stream], Stream], empty: Stream, rows: int
    ) -> torch.Tensor:
        """The residual stream after the branch, for blocks of so many rows."""
        kernels, base = self._kernels, self._base
        normed = kernels.rms_norm(residual, norm, self._dtype, is_vast=True)
        dynamic = kernels.linear(normed, self._projection).view(len(normed), *base.shape[:2], -1)
        output = branch(empty._replace(values=kernels.convolve(normed, base[0], dynamic[:, 0], rows))).residual
        return kernels.convolve(output, base[1], dynamic[:, 1], rows, residual)
