"""Runs any other full-attention causal model through transformers' forward, with our attention inside."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import Layout, Rows, Runs, cache_cells
from draftline.models.cache import CacheShape, KVCache
from draftline.models.decoder import context_limit, padding_mask
from draftline.models.language import LanguageCheckpoint

_ATTENTION = "draftline_paged"


class _NoRope(NamedTuple):
    """The model turns its own queries and keys."""

    table: torch.Tensor
    is_multimodal: bool = False


class TransformersDecoder:
    cache_shape: CacheShape

    def __init__(self, language: LanguageCheckpoint, live_vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        self._config = language.config
        self._model = language.transformers_model(torch.float32, attn_implementation="eager").requires_grad_(False)
        self._padding: torch.Tensor | None = None
        self.table = self._model.get_input_embeddings()(torch.arange(language.vocab_size))
        self._adopt_attention()
        for parameter in self._model.to(device).parameters():  # Buffers, such as RoPE's, stay in float32.
            parameter.data = parameter.data.to(dtype)
        self.table = self.table.to(device, dtype)
        self.cache_shape = self.cache_shape._replace(dtype=dtype)
        self._padding = padding_mask(language.vocab_size, live_vocab, device)

    def make_rope(self, positions: int) -> _NoRope:
        return _NoRope(self.table.new_empty(0))

    def forward(
        self,
        rows: torch.Tensor,
        layout: Layout,
        cache: KVCache,
        layer_rows: Sequence[torch.Tensor] = (),
        feature_layers: Sequence[int] | None = None,
    ) -> list[torch.Tensor]:
        # Drafts may stand past the last learned position; what they yield is thrown away.
        positions = layout.rows.rope_rows.clamp(max=context_limit(self._config) - 1).long()
        output = self._model.base_model(
            inputs_embeds=rows[None], position_ids=positions[None], use_cache=False, paged=(layout, cache)
        )
        return [output.last_hidden_state[0]]

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        out.copy_(self._model.get_output_embeddings()(hidden))
        out *= (getattr(self._config, "logit_scale", None) or 1) / getattr(self._config, "logits_scaling", 1)
        if cap := getattr(self._config, "final_logit_softcapping", None):
            out.div_(cap).tanh_().mul_(cap)
        return out if self._padding is None else out.add_(self._padding)

    def _adopt_attention(self) -> None:
        """Switches attention, and proves it by decoding a few tokens one at a time as the model does at once."""
        ids = torch.arange(1, 5)
        refusal = f"cannot run model type {self._config.model_type!r}: it is not plain full attention"
        try:
            expected = self._model(ids[None], use_cache=True)
            layers = expected.past_key_values.layers
            _, kv_heads, _, head_size = layers[0].keys.shape
            self.cache_shape = CacheShape(len(layers), kv_heads, head_size, torch.float32)
            self._model.set_attn_implementation(_ATTENTION)
            cache = KVCache(self.cache_shape, 2, ids.device)
            for position, token in enumerate(ids):
                hidden = self.forward(self.table[token, None], _lone_row(position), cache)[-1]
            logits = self.logits(hidden, torch.empty(1, len(self.table)))
        except Exception as error:  # Each unsupported design fails in its own way.
            raise SetupError(f"{refusal} ({type(error).__name__}: {error})") from error
        if not torch.allclose(logits[0], expected.logits[0, -1], rtol=1e-3, atol=1e-3):
            raise SetupError(f"{refusal} (its logits change under paged attention)")


def _lone_row(position: int) -> Layout:
    slot, place = torch.zeros(1, dtype=torch.int32), torch.tensor([position], dtype=torch.int32)
    return Layout(Rows(slot, place, place, slot), Runs([1], slot.device), torch.empty(0), slot[None] + 1)


def _paged_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    for feature in ("softcap", "s_aux"):
        if options.get(feature) is not None:
            raise NotImplementedError(f"attention with {feature}")
    layout, cache = options["paged"]
    layer = cache.layers[module.layer_idx]
    queries, keys, values = (heads[0].transpose(0, 1).to(layer.keys.dtype) for heads in (query, key, value))
    cells = cache_cells(layout.block_table, layout.rows.slots, layout.rows.positions)
    layer.keys[cells], layer.values[cells] = keys, values
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    attended = kernels_for(query.device).attend(queries.contiguous(), layer, layout, scale)
    return attended.view(1, *queries.shape), None


AttentionInterface.register(_ATTENTION, _paged_attention)
