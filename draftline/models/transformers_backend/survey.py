"""Tells from a model's config whether paged attention can stand in for its own, by running it without data."""

from typing import Any

import torch
from transformers import AttentionInterface

from draftline.errors import SetupError
from draftline.models.cache import CacheShape
from draftline.models.language import LanguageCheckpoint
from draftline.models.mixers.attention import head_size_of
from draftline.models.transformers_backend.model import skeleton

_SURVEY = "draftline_survey"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_FEATURES = {"softcap": "its attention scores are capped", "s_aux": "its attention has sinks"}


def not_plain(config: Any, reason: str) -> SetupError:
    return SetupError(f"cannot run model type {config.model_type!r}: it is not plain full attention ({reason})")


def survey(language: LanguageCheckpoint, dtype: torch.dtype) -> CacheShape:
    """The model's KV cache, or a refusal."""
    config, model = language.config, skeleton(language)
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise not_plain(config, f"it has {' and '.join(sorted(others))} layers")
    if getattr(config, "hidden_size_per_layer_input", None):
        raise not_plain(config, "its layers look up embeddings of their own")
    calls = _attention_calls(model, config)
    if not calls:
        raise not_plain(config, "it has none that transformers can exchange")
    if len(calls) != config.num_hidden_layers:
        raise not_plain(config, f"its {config.num_hidden_layers} layers attend {len(calls)} times")
    if len(shapes := set(calls)) > 1:
        sizes = " and ".join(f"{heads} of size {size}" for heads, size, _ in sorted(shapes))
        raise not_plain(config, f"its layers differ in their KV heads: {sizes}")
    kv_heads, key_size, value_size = calls[0]
    if key_size != value_size:
        raise not_plain(config, f"its keys have size {key_size} and its values {value_size}")
    return CacheShape(len(calls), kv_heads, key_size, dtype)


def _attention_calls(model: Any, config: Any) -> list[tuple[int, int, int]]:
    """For each, the KV heads and the sizes of a key and a value."""
    calls: list[tuple[int, int, int]] = []
    try:
        model.set_attn_implementation(_SURVEY)
        ids = torch.zeros(1, 2, dtype=torch.int64, device="meta")
        rows = model.get_input_embeddings()(ids)
        _ = model.base_model(inputs_embeds=rows, position_ids=ids, use_cache=False, calls=calls).last_hidden_state
    except _Unsupported as error:
        raise not_plain(config, str(error)) from error
    except Exception as error:  # Each unsupported design fails in its own way.
        if not model.is_backend_compatible():
            return []
        if "meta" not in str(error).lower() or getattr(config, "is_heterogeneous", False):
            raise not_plain(config, f"{type(error).__name__}: {error}") from error
        # It branches on data, as LongRoPE does. The config has to do, until the proof on its weights.
        kv_heads, size = getattr(config, "num_key_value_heads", config.num_attention_heads), head_size_of(config)
        return (calls[:1] or [(kv_heads, size, size)]) * config.num_hidden_layers
    return calls


class _Unsupported(Exception):
    pass


def _note_call(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    for feature, meaning in _FEATURES.items():
        if options.get(feature) is not None:
            raise _Unsupported(meaning)
    if not options.get("is_causal", getattr(module, "is_causal", True)):
        raise _Unsupported("its tokens see those after them")
    if "calls" not in options:
        raise _Unsupported("its layers pass no arguments on to their attention")
    options["calls"].append((key.shape[1], key.shape[3], value.shape[3]))
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(_SURVEY, _note_call)
