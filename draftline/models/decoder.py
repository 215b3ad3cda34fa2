"""Our own Llama-family decoder, over packed rows and a paged cache."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import Layout, Linear
from draftline.models.cache import CacheShape, KVCache
from draftline.models.language import LanguageCheckpoint
from draftline.models.layer import Layer, head_size_of
from draftline.models.rope import Rope
from draftline.models.weights.loader import WeightLoader

_DEFAULT_CONTEXT_CAP = 32768


class Decoder(Protocol):
    table: torch.Tensor
    cache_shape: CacheShape

    def make_rope(self, positions: int) -> Any: ...

    def forward(
        self,
        rows: torch.Tensor,
        layout: Layout,
        cache: KVCache,
        layer_rows: Sequence[torch.Tensor] = (),
        feature_layers: Sequence[int] | None = None,
    ) -> list[torch.Tensor]:
        """The residual stream entering each of `feature_layers` (by default all), then the output of the final
        norm, for which the number of layers stands too."""

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor: ...


class NativeDecoder:
    def __init__(self, language: LanguageCheckpoint, live_vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        config = self._config = language.config
        weights = WeightLoader(language.reader(device), language.has, config, device, dtype)
        layers = [f"layers.{index}." for index in range(config.num_hidden_layers)]
        self.table, self.output = load_table_and_output(language, live_vocab, device, dtype)
        self.cache_shape = CacheShape(len(layers), config.num_key_value_heads, head_size_of(config), dtype)
        self._blocks = [Layer(weights, layer) for layer in layers]
        self._norms = [weights.norm(f"{layer}input_layernorm") for layer in layers]
        self._final_norm = weights.norm("norm")
        self._kernels = kernels_for(device)
        self._prepared_output = self._kernels.prepare(self.output)

    def make_rope(self, positions: int) -> Rope:
        return Rope(self._config, self.cache_shape.head_size, positions, self.table.device)

    def forward(
        self,
        rows: torch.Tensor,
        layout: Layout,
        cache: KVCache,
        layer_rows: Sequence[torch.Tensor] = (),
        feature_layers: Sequence[int] | None = None,
    ) -> list[torch.Tensor]:
        stream = self._kernels.enter(rows, self._norms[0], rows.dtype)
        numbers = range(len(self._blocks) + 1)
        kept = numbers[:-1] if feature_layers is None else [numbers[layer] for layer in feature_layers]
        states = {}
        for index, (block, next_norm) in enumerate(zip(self._blocks, [*self._norms[1:], None], strict=True)):
            if index in kept:
                states[index] = stream.residual
            stream = block.forward(stream, layout, cache.layers[index], next_norm)
            if index < len(layer_rows):
                stream = self._kernels.enter(stream.residual + layer_rows[index], next_norm, rows.dtype)
        final = states[numbers[-1]] = self._kernels.rms_norm(stream.residual, self._final_norm, rows.dtype)
        return [*(states[index] for index in kept), final]

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(hidden, self._prepared_output, out)


def load_table_and_output(
    language: LanguageCheckpoint, live_vocab: int, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, Linear]:
    table = language.reader(device)("embed_tokens.weight", (language.vocab_size, language.hidden_size))
    table, head = table.to(device, dtype), language.output_head(device)
    weight = table if head is None else head.to(device, dtype)
    if len(weight) != len(table):  # A fine-tune may have grown only one of the two.
        weight = torch.nn.functional.pad(weight, (0, 0, 0, len(table) - len(weight)))
    head_rows = len(table) if head is None else len(head)
    return table, Linear(weight, padding_mask(len(table), min(live_vocab, head_rows), device))


def padding_mask(vocab_size: int, live_vocab: int, device: torch.device) -> torch.Tensor | None:
    """A bias that keeps the ids from `live_vocab` on, which are no tokens, from ever being chosen."""
    if live_vocab >= vocab_size:
        return None
    return torch.where(torch.arange(vocab_size, device=device) < live_vocab, 0.0, -torch.inf)


def served_context(config: Any, asked: int | None) -> int:
    return asked or min(context_limit(config), _DEFAULT_CONTEXT_CAP)


def context_limit(config: Any) -> int:
    """How far the model attends in full with one set of RoPE frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    limit = getattr(config, "max_position_embeddings", None) or 2048
    if rope.get("rope_type") == "yarn":
        limit = max(limit, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    if rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None)
    return min(limit, window) if slides and window else limit
