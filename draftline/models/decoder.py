"""Our own decoder: any family's layers, over packed tokens and a paged KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import Layout, Linear
from draftline.models.adapters.projection import Module
from draftline.models.cache import CacheShape, KVCache
from draftline.models.families import LanguageFamily, sliding_shape
from draftline.models.key_ranges import TYPICAL_POSITIONS
from draftline.models.language import LanguageCheckpoint
from draftline.models.layer import FULL, SLIDING
from draftline.models.mixers.attention import Attention, head_size_of
from draftline.models.rope import Rope, rope_bound
from draftline.models.weights.loader import WeightLoader


class Decoder(Protocol):
    table: torch.Tensor
    embedding_scale: float
    cache_shape: CacheShape
    modules: list[Module]
    """Those that adapters may add to."""

    def make_rope(self, positions: int) -> Any: ...

    def forward(
        self,
        rows: torch.Tensor,
        layout: Layout,
        cache: KVCache,
        layer_rows: Sequence[torch.Tensor] = (),
        feature_layers: Sequence[int] | None = None,
        output_tokens: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """The residual stream entering each of `feature_layers` (by default all), then the output of the final
        norm, for which the number of layers stands too. That last holds only `output_tokens`, if they are given."""

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor: ...


class NativeDecoder:
    def __init__(self, language: LanguageCheckpoint, live_vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        config, family = language.config, language.family
        assert family, "only a native model comes here"
        self._config, self._family = config, family
        self.embedding_scale, self.span_token = language.embedding_scale(dtype), language.span_token
        self.table, self.output = load_table_and_output(language, live_vocab, device, dtype)
        loader = WeightLoader(language.reader(device), language.has, config, device, dtype, language.shape_of)
        loader = replace(loader, quantised=language.quantised, rounding=language.rounding)
        stack, self.modules = family.load_stack(loader), loader.modules
        self._layers, self._norms, self._final_norm, self.cache_shape, self._input_scale, self._logit_cap = stack
        if language.has_fp8_cache:
            rope, mixers = self.make_rope(TYPICAL_POSITIONS), enumerate(layer.mixer for layer in self._layers)
            ranges = tuple((number, mixer.key_range(rope)) for number, mixer in mixers if isinstance(mixer, Attention))
            self.cache_shape = self.cache_shape._replace(is_fp8=True, key_ranges=ranges)
        self._kernels = kernels_for(device)
        self._prepared_output = self._kernels.prepare(self.output)

    def make_rope(self, positions: int) -> Rope:
        return make_rope(self._family, self._config, positions, self.table.device)

    def forward(
        self,
        rows: torch.Tensor,
        layout: Layout,
        cache: KVCache,
        layer_rows: Sequence[torch.Tensor] = (),
        feature_layers: Sequence[int] | None = None,
        output_tokens: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        scaled = rows if self._input_scale == 1 else rows.float() * self._input_scale
        stream = self._kernels.enter(scaled, self._norms[0], rows.dtype)
        numbers = range(len(self._layers) + 1)
        kept = numbers[:-1] if feature_layers is None else [numbers[number] for number in feature_layers]
        states, last = {}, len(self._layers) - 1
        # Nothing reads the other tokens after the last mixer, so the last MLP can leave them out.
        are_few = output_tokens is not None and len(output_tokens) < len(rows)
        selects_early = are_few and numbers[-1] not in kept and len(layer_rows) <= last and not layout.adapters
        for index, (layer, next_norm) in enumerate(zip(self._layers, [*self._norms[1:], None], strict=True)):
            if index in kept:
                states[index] = stream.residual
            tokens = output_tokens if selects_early and index == last else None
            stream = layer.forward(stream, layout, cache.by_layer[index], next_norm, tokens)
            if index < len(layer_rows):
                stream = self._kernels.enter(stream.residual + layer_rows[index], next_norm, rows.dtype)
        final = states[numbers[-1]] = self._kernels.rms_norm(
            stream.residual, self._final_norm, rows.dtype, self._family.is_vast
        )
        if output_tokens is not None and not selects_early:
            final = final.index_select(0, output_tokens)
        return [*(states[index] for index in kept), final]

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        logits = self._kernels.linear(hidden, self._prepared_output, out)
        return self._kernels.cap_logits(logits, self._logit_cap) if self._logit_cap else logits


def make_rope(family: LanguageFamily, config: Any, positions: int, device: torch.device) -> Rope:
    full, sliding = (family.plain_config(config, kind) for kind in (FULL, SLIDING))
    rope = Rope(full, head_size_of(full), positions, device)
    if (sliding.rope_parameters, head_size_of(sliding)) != (full.rope_parameters, head_size_of(full)):
        rope.sliding_table = Rope(sliding, head_size_of(sliding), positions, device).table
    return rope


def load_table_and_output(
    language: LanguageCheckpoint, live_vocab: int, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, Linear]:
    table = language.reader(device)("embed_tokens.weight", (language.vocab_size, language.hidden_size))
    table, head = table.to(device, dtype), language.output_head(device)
    weight = table if head is None else head.to(device, dtype)
    if len(weight) != len(table):  # A fine-tune may have grown only one of the two.
        weight = torch.nn.functional.pad(weight, (0, 0, 0, len(table) - len(weight)))
    head_length = len(table) if head is None else len(head)
    return table, Linear(weight, padding_mask(len(table), min(live_vocab, head_length), device))


def padding_mask(vocab_size: int, live_vocab: int, device: torch.device) -> torch.Tensor | None:
    """A bias that keeps the ids from `live_vocab` on, which are no tokens, from ever being chosen."""
    if live_vocab >= vocab_size:
        return None
    return torch.where(torch.arange(vocab_size, device=device) < live_vocab, 0.0, -torch.inf)


def served_context(config: Any, asked: int | None) -> int:
    return asked or context_limit(config)


def context_limit(config: Any) -> int:
    """How far the model is computed as it was trained."""
    return context_bound(config)[0]


def context_bound(config: Any) -> tuple[int, str | None]:
    """The limit and, if the model itself goes further, what it would need that is not built."""
    limit, unbuilt = rope_bound(config)
    if sliding_shape(config):
        return limit, unbuilt
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None)
    return (window, "a sliding window") if slides and window and window < limit else (limit, unbuilt)
