"""Runs any other full-attention causal model through transformers' forward, with our attention inside."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AttentionInterface, GradientCheckpointingLayer

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import Layout, Rows, Runs, cache_cells
from draftline.models.adapters.projection import Module
from draftline.models.cache import KVCache
from draftline.models.decoder import context_limit, padding_mask
from draftline.models.language import LanguageCheckpoint
from draftline.models.transformers_backend.model import load_model
from draftline.models.transformers_backend.survey import not_plain, survey

_ATTENTION = "draftline_paged"


class _NoRope(NamedTuple):
    """The model turns its own queries and keys."""

    table: torch.Tensor
    is_multimodal: bool = False
    sliding_table: None = None


class TransformersDecoder:
    embedding_scale = 1.0  # Its table is scaled already.

    def __init__(self, language: LanguageCheckpoint, live_vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        self._config = language.config
        self.cache_shape = survey(language, dtype)
        self.modules: list[Module] = []
        self._model = load_model(language, dtype)
        self._padding: torch.Tensor | None = None
        self.table = language.embedding_table().to(dtype)
        self._adopt_attention()
        self._model.to(device)
        embedding = self._model.get_input_embeddings()
        is_plain = type(embedding) is nn.Embedding  # Then the device needs no second copy.
        self.table = embedding.weight.data[: len(self.table)] if is_plain else self.table.to(device)
        self._padding = padding_mask(len(self.table), live_vocab, device)

    def make_rope(self, positions: int) -> _NoRope:
        return _NoRope(self.table.new_empty(0))

    def forward(
        self,
        rows: torch.Tensor,
        layout: Layout,
        cache: KVCache,
        layer_rows: Sequence[torch.Tensor] = (),
        feature_layers: Sequence[int] | None = None,
        output_tokens: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        # Drafts may stand past the last learned position; what they yield is thrown away.
        positions = layout.rows.rope_rows.clamp(max=context_limit(self._config) - 1).long()
        output = self._model.base_model(
            inputs_embeds=rows[None], position_ids=positions[None], use_cache=False, paged=(layout, cache)
        )
        hidden = output.last_hidden_state[0]
        return [hidden if output_tokens is None else hidden.index_select(0, output_tokens)]

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        out.copy_(self._model.get_output_embeddings()(hidden))
        out *= (getattr(self._config, "logit_scale", None) or 1) / getattr(self._config, "logits_scaling", 1)
        if cap := getattr(self._config, "final_logit_softcapping", None):
            out.div_(cap).tanh_().mul_(cap)
        return out if self._padding is None else out.add_(self._padding)

    def _adopt_attention(self) -> None:
        """Switches attention, and proves it by decoding a few tokens in two steps as the model does at once."""
        ids = torch.arange(1, 5)
        cache = KVCache(self.cache_shape._replace(dtype=torch.float32), 2, ids.device)
        try:
            with _in_float32(self._model):
                expected = self._model(ids[None], use_cache=False).logits[0, -1]
                rows = self._model.get_input_embeddings()(ids)
                self._model.set_attn_implementation(_ATTENTION)
                self.forward(rows[:3].clone(), _run(0, 3), cache)
                hidden = self.forward(rows[3:].clone(), _run(3, 1), cache)[-1]
                logits = self.logits(hidden, torch.empty(1, len(self.table)))
        except Exception as error:  # Each unsupported design fails in its own way.
            raise not_plain(self._config, f"{type(error).__name__}: {error}") from error
        if not torch.allclose(logits[0], expected, rtol=1e-3, atol=1e-3):
            raise not_plain(self._config, "its logits change under paged attention")
        # In 16 bits transformers rounds the factor by which some families scale their embeddings.
        if not torch.allclose(self.table[ids].float(), rows, rtol=0.02, atol=1e-4):
            raise SetupError(f"cannot run model type {self._config.model_type!r}: its embeddings are no plain table")


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Computes in float32, so that rounding hides no fault. A layer's weights are widened only while it runs."""
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def widen(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].float()

    def restore(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    with ExitStack() as stack:
        stack.callback(restore, stored)
        widen(stored.keys() - {parameter for layer in layers for parameter in layer.parameters()})
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: widen(layer.parameters())))
            stack.enter_context(layer.register_forward_hook(lambda layer, *_: restore(layer.parameters())))
        yield


def _run(start: int, count: int) -> Layout:
    slots, places = torch.zeros(count, dtype=torch.int32), torch.arange(start, start + count, dtype=torch.int32)
    return Layout(Rows(slots, places, places, slots), Runs([count], slots.device), torch.empty(0), slots[None, :1] + 1)


def _paged_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    layout, cache = options["paged"]
    layer = cache.layers[module.layer_idx]
    queries, keys, values = (heads[0].transpose(0, 1).to(layer.keys.dtype) for heads in (query, key, value))
    if values.is_cuda and values.dtype == torch.float16:  # As the kernels' `cacheable` does.
        values = values.nan_to_num()
    cells = cache_cells(layout.block_table, layout.rows.slots, layout.rows.positions)
    layer.keys[cells], layer.values[cells] = keys, values
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    attended = kernels_for(query.device).attend(queries.contiguous(), layer, layout, scale)
    return attended.view(1, *queries.shape), None


AttentionInterface.register(_ATTENTION, _paged_attention)
