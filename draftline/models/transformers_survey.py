"""Tells from a model's config whether paged attention can stand in for its own, by running it without data."""

import logging
from typing import Any

import torch
from transformers import AttentionInterface

from draftline.errors import SetupError
from draftline.models.cache import CacheShape
from draftline.models.language import LanguageCheckpoint
from draftline.models.transformers_model import skeleton

_SURVEY = "draftline_survey"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_FEATURES = {"softcap": "its attention scores are capped", "s_aux": "its attention has sinks"}


def not_plain(config: Any, reason: str) -> SetupError:
    return SetupError(f"cannot run model type {config.model_type!r}: it is not plain full attention ({reason})")


def survey(language: LanguageCheckpoint, dtype: torch.dtype) -> CacheShape:
    """The model's KV cache, or a refusal."""
    config = language.config
    # The default way through a mixture's experts looks at the routing's values.
    model = skeleton(language, attn_implementation="eager")
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise not_plain(config, f"it has {' and '.join(sorted(others))} layers")
    if model._is_stateful:
        raise not_plain(config, "it has a recurrent state")
    if not model._can_set_attn_implementation():
        raise not_plain(config, "transformers cannot exchange its attention")
    model.set_attn_implementation(_SURVEY)
    calls: list[tuple[int, int, int]] = []
    rows = model.get_input_embeddings()(torch.zeros(1, 2, dtype=torch.int64, device="meta"))
    try:
        model.base_model(
            inputs_embeds=rows, position_ids=torch.arange(2, device="meta")[None], use_cache=False, calls=calls
        )
    except _Unsupported as error:
        raise not_plain(config, str(error)) from error
    except Exception as error:
        logging.getLogger(__name__).warning("META %s %s", len(calls), repr(error)[:150])
    if not calls:
        raise not_plain(config, "no calls")
    if len(shapes := set(calls)) > 1:
        sizes = " and ".join(f"{heads} of size {size}" for heads, size, _ in sorted(shapes))
        raise not_plain(config, f"its layers differ in their KV heads: {sizes}")
    kv_heads, key_size, value_size = calls[0]
    if key_size != value_size:
        raise not_plain(config, f"its keys have size {key_size} and its values {value_size}")
    return CacheShape(max(len(calls), config.num_hidden_layers), kv_heads, key_size, dtype)


class _Unsupported(Exception):
    pass


def _note_call(
    _module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    for feature, meaning in _FEATURES.items():
        if options.get(feature) is not None:
            raise _Unsupported(meaning)
    if "calls" not in options:
        raise _Unsupported("its layers pass no arguments on to their attention")
    options["calls"].append((key.shape[1], key.shape[3], value.shape[3]))
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(_SURVEY, _note_call)
