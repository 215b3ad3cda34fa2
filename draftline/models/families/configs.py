"""Reads any family's `config.json`, also in the dialects that transformers does not know."""

import copy
from typing import Any

from transformers import AutoConfig

from draftline.errors import SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.families import phi3, qwen
from draftline.models.files.formats import config_tables

_TIE = "tie_word_embeddings"


def read_configs(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """transformers' config of the model, and the language model's within it."""
    values = checkpoint.config.get("llm_config", checkpoint.config)  # InternVL2 nests it under this name.
    model_type = str(values.get("model_type"))
    is_original_llava = model_type.startswith("llava") and "text_config" not in values
    if model_type in ("internlm2", "mimo") or is_original_llava:
        # These name code that transformers does not ship, but each is one of its decoders.
        hints = f"{model_type} {values.get('architectures')}".lower()
        twins = {"qwen": "qwen2", "mimo": "qwen2", "mistral": "mistral"}
        model_type = next((twin for hint, twin in twins.items() if hint in hints), "llama")
    try:
        fields = {name: value for name, value in values.items() if name != "model_type"}
        fields = phi3.in_current_words(fields) if model_type == "phi3" else fields
        twin, fields = ("qwen2", qwen.as_qwen2(fields)) if model_type == "qwen" else (model_type, fields)
        whole = AutoConfig.for_model(twin, **copy.deepcopy(fields))
        config = whole.get_text_config()
    except Exception as error:  # The checks of a config's fields raise errors with no common base.
        reason = "transformers does not know it" if "Unrecognized" in str(error) else " ".join(str(error).split())
        raise SetupError(f"cannot run {checkpoint.name} of model type {model_type!r}: {reason}") from error
    if not all(hasattr(config, size) for size in ("hidden_size", "vocab_size", "num_hidden_layers")):
        raise SetupError(f"cannot run {checkpoint.name} of model type {model_type!r}: it is no language model")
    # The flag stands on the outer config, the inner one or both, and some classes of text config lack it.
    stated = stated_ties(checkpoint)
    defaults = [getattr(part, _TIE, False) for part in ([whole] if stated else [whole, config])]
    config.tie_word_embeddings = any([*stated, *defaults])
    if config.model_type.startswith("qwen3") and "mrope_section" in (getattr(config, "rope_parameters", None) or {}):
        config.rope_parameters["mrope_interleaved"] = True  # transformers' code does so whatever the file says.
    return whole, config


def stated_ties(checkpoint: Checkpoint) -> list[bool]:
    return [table[_TIE] for table in config_tables(checkpoint.config) if _TIE in table]
