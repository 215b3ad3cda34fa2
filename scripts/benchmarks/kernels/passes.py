"""Passes over random weights and a random cache, without an engine."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig

from draftline.kernels import kernels_for
from draftline.kernels.records import PAGE, Layout, Rows, Runs
from draftline.models.cache import CacheShape, KVCache
from draftline.models.families import llama
from draftline.models.files.schemes import Scheme
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.tensors import random_weight
from scripts.benchmarks.kernels.timer import GPU, Work


def layout_of(runs: list[int], start: int, rope: torch.Tensor) -> Layout:
    """Each run is a sequence that has `start` positions cached, in blocks of its own. A row's id is its position."""
    slots = torch.arange(len(runs)).repeat_interleave(torch.tensor(runs))
    positions = torch.cat([start + torch.arange(length) for length in runs])
    table = 1 + torch.arange(len(runs) * (1 + (start + max(runs)) // PAGE)).view(len(runs), -1)
    slots, positions, table = (part.to(rope.device, torch.int32) for part in (slots, positions, table))
    return Layout(Rows(slots, positions, positions, positions), Runs(runs, rope.device), rope, table)


def random_cache(shape: CacheShape, blocks: int, device: torch.device) -> KVCache:
    """With block 0 beside so many."""
    cache = KVCache(shape, 1 + blocks, device)
    cache.entries.copy_(torch.randn_like(cache.entries, dtype=shape.dtype))
    return cache


class Layers:
    """A few of a Llama shape's layers, and an output head."""

    def __init__(self, shape: dict[str, Any], count: int, rounding: Scheme | None = None) -> None:
        config: Any = LlamaConfig(**shape)
        loader = WeightLoader(partial(random_weight, device=GPU), lambda _: False, config, GPU, torch.bfloat16)
        loader = replace(loader, rounding=rounding)
        self.layers, self.norm = [llama.load_layer(loader, f"{layer}.") for layer in range(count)], loader.norm("norm")
        self.output = loader.dense("lm_head", config.vocab_size, config.hidden_size)
        cache_shape = CacheShape(count, config.num_key_value_heads, config.head_dim, torch.bfloat16)
        self.cache, self.kernels = random_cache(cache_shape, 2600, GPU), kernels_for(GPU)
        self.rope = torch.rand(4096, config.head_dim, device=GPU)

    def pass_over(self, runs: list[int], start: int, with_logits: bool = True) -> Work:
        kernels, layout = self.kernels, layout_of(runs, start, self.rope)
        logits = torch.empty(sum(runs) * with_logits, self.output.outputs, device=GPU)

        def forward() -> torch.Tensor:
            stream = kernels.enter(kernels.lookup(self.output.weight, layout.rows.ids), self.norm, torch.bfloat16)
            for layer, cache_layer in zip(self.layers, self.cache.layers, strict=True):
                stream = layer.forward(stream, layout, cache_layer, self.norm)
            return kernels.linear(stream.values, self.output, logits) if with_logits else stream.residual

        return forward
