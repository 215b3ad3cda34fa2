"""A language model as transformers builds it, for the families that our own decoder does not run."""

import copy
import re
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from draftline.errors import SetupError, first_line_of
from draftline.models.files.weight_files import MTP_OR_VISION
from draftline.models.language import LanguageCheckpoint
from draftline.models.weights.tensors import checked, random_weight


def load_model(language: LanguageCheckpoint, dtype: torch.dtype) -> Any:
    """On the CPU, with transformers' plainest attention."""
    model = _random_model(language, dtype) if language.random_weights else _stored_model(language, dtype)
    return model.eval().requires_grad_(False)


def skeleton(language: LanguageCheckpoint) -> Any:
    """The model on the meta device: shapes without data."""
    with torch.device("meta"):
        return _build(language, torch.bfloat16).eval().requires_grad_(False)


def embedding_table(language: LanguageCheckpoint) -> torch.Tensor:
    """Reads the table alone, and puts it through its module, since some families scale their embeddings."""
    model = skeleton(language)
    module = model.get_input_embeddings()
    shape = tuple(module.weight.shape)
    if language.random_weights:
        table = random_weight("embed_tokens.weight", shape, torch.device("cpu"))
    else:
        name = _table_name(language, model)
        table = checked(language.checkpoint[name], shape, f"{name} in {language.checkpoint.name}")
    if type(module) is nn.Embedding:
        return table[: language.vocab_size]
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, torch.empty_like(buffer, device="cpu", dtype=torch.float32))
    for part in model.modules():  # As `from_pretrained` gives buffers their values.
        part._is_hf_initialized = part is not module
    model.initialize_weights()
    module.weight = nn.Parameter(table.float(), requires_grad=False)
    return module(torch.arange(language.vocab_size))


def _table_name(language: LanguageCheckpoint, model: Any) -> str:
    """Files differ from the model in their prefixes, may use older words, and may hold a tied table as the head."""
    checkpoint, weight = language.checkpoint, model.get_input_embeddings().weight
    names = sorted((name for name in checkpoint.keys() if not MTP_OR_VISION.search(name)), key=len)  # noqa: SIM118
    own, *tied = (
        "." + ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter is weight
    )
    for name in chain(
        (name for name in names if f".{name}".endswith(own)),
        (name for name in names if re.search("emb|wte", name) and checkpoint[name].shape == weight.shape),
        (name for name in names if f".{name}".endswith(tuple(tied))),
    ):
        return name
    raise SetupError(f"{checkpoint.name} holds no language model weights (no embedding table)")


def _build(language: LanguageCheckpoint, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(language.whole_config)
    if "llm_config" in language.checkpoint.config:
        outer = language.checkpoint.config.get("model_type")
        raise SetupError(f"cannot run {config.model_type} inside {outer}: only our own decoder reads that layout")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise SetupError(
            f"cannot run model type {config.model_type!r}: Draftline's own decoder does not cover "
            f"{language.config.model_type!r}, and transformers has no causal language model for it"
        )
    try:
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    except Exception as error:  # A config that makes no model fails wherever its first bad value is used.
        raise SetupError(f"cannot run model type {config.model_type!r}: {type(error).__name__}: {error}") from error


def _stored_model(language: LanguageCheckpoint, dtype: torch.dtype) -> Any:
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "eager", "output_loading_info": True}
    try:
        if language.scheme:
            loaded = _expanded_model(language, options)
        else:
            loaded = AutoModelForCausalLM.from_pretrained(
                language.checkpoint.folder, trust_remote_code=False, **options
            )
    except (ValueError, OSError) as error:
        reason = first_line_of(error)
        raise SetupError(f"cannot run {language.config.model_type} as a causal model: {reason}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would go on with random ones.
        raise SetupError(f"{language.checkpoint.name} lacks {len(missing)} tensors, such as {missing[0]}")
    language.require_spare(report["unexpected_keys"])
    return model


def _expanded_model(language: LanguageCheckpoint, options: dict[str, Any]) -> Any:
    """transformers would need each format's library, and drops modelopt's scales."""
    checkpoint, model = language.checkpoint, skeleton(language)
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)
    tensors = {name: _plain(language, name, options["dtype"]) for name in checkpoint.keys()}  # noqa: SIM118
    return type(model).from_pretrained(None, config=model.config, state_dict=tensors, **options)


def _plain(language: LanguageCheckpoint, name: str, dtype: torch.dtype) -> torch.Tensor:
    tensor = language.checkpoint[name]
    if language.checkpoint.quantised(name):
        return tensor.to(dtype)
    return checked(tensor, tuple(tensor.shape), name) if tensor.ndim > 1 and name.endswith(".weight") else tensor


def _random_model(language: LanguageCheckpoint, dtype: torch.dtype) -> Any:
    with no_init_weights():
        model = _build(language, dtype)
    model.tie_weights()
    table = model.get_input_embeddings().weight
    for name, parameter in model.named_parameters():
        seed = "embed_tokens.weight" if parameter is table else name
        parameter.data.copy_(random_weight(seed, tuple(parameter.shape), parameter.device))
    return model
