"""Attention whose output is normed before it is added, over its own cache or over another model's."""

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import AttentionInputs, LayerCache, Layout, Norm, Stream
from draftline.models.mixers.attention import Attention
from draftline.models.rope import paired_order
from draftline.models.weights.loader import WeightLoader


class SandwichAttention(Attention):
    def __init__(
        self,
        loader: WeightLoader,
        prefix: str,
        post_norm: Norm,
        scale: float,
        window: int | None,
        sees_ahead: bool = True,
        norms_values: bool = False,
        shares_keys: bool = False,
    ) -> None:
        """Without `sees_ahead`, the layer is causal within a prompt's spans too."""
        self.norms_values, self.shares_keys = norms_values, shares_keys
        super().__init__(loader, prefix, scale=scale, window=window)
        self._post_norm, self._sees_ahead = post_norm, sees_ahead

    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        layout = layout.within(self._window) if self._window else layout
        layout = layout if self._sees_ahead else layout._replace(last_keys=None)
        attended = self._kernels.attend(self._project_qkv(stream, layout, cache), cache, layout, self._scale)
        output = self._output.of(attended, layout.adapters)
        branch = self._kernels.linear(attended, output, torch.empty_like(stream.residual))
        return self._kernels.add_normed(stream, branch, self._post_norm, next_norm)


class BorrowingAttention:
    """It has queries alone, and writes nothing to the cache that it is given."""

    def __init__(self, loader: WeightLoader, prefix: str, post_norm: Norm, scale: float, window: int | None) -> None:
        config, self._kernels = loader.config, kernels_for(loader.device)
        size, width = config.head_dim, config.num_attention_heads * config.head_dim
        queries = loader.weight(f"{prefix}q_proj", width, config.hidden_size).reorder(paired_order(width, size))
        gain, eps = loader.norm(f"{prefix}q_norm", size)
        norm = Norm(gain[paired_order(size, size)], eps)
        self._inputs = AttentionInputs(self._kernels.prepare(queries.operand), norm, norm)
        self._output = self._kernels.prepare(loader.weight(f"{prefix}o_proj", config.hidden_size, width).operand)
        self._post_norm, self._scale, self._window = post_norm, scale, window

    def forward(self, stream: Stream, layout: Layout, cache: LayerCache, next_norm: Norm | None) -> Stream:
        kernels, layout = self._kernels, layout.within(self._window) if self._window else layout
        no_heads = cache._replace(keys=cache.keys[:, :0], values=cache.values[:, :0])
        attended = kernels.attend(
            kernels.project_qkv(stream, self._inputs, layout, no_heads), cache, layout, self._scale
        )
        branch = kernels.linear(attended, self._output, torch.empty_like(stream.residual))
        return kernels.add_normed(stream, branch, self._post_norm, next_norm)
