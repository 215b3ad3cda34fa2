"""What a client may want to know of the served checkpoint."""

import logging
from typing import Any

from draftline.config import Settings
from draftline.models.checkpoint import locate
from draftline.models.files.formats import optional_table
from draftline.prompts.text.tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

_DOCUMENTED = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "max_tokens": None,
    "skip_special_tokens": True,
}
"""The defaults of chat completions and completions, under the client's keywords."""


def model_info(settings: Settings, tokenizer: ChatTokenizer) -> dict[str, Any]:
    tokens = {name: tokenizer.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return {
        "model": settings.model,
        "tool_format": tokenizer.chat.format_name,
        "tokenizer": {"tokenizer_class": tokenizer.class_name, **tokens, "chat_template": tokenizer.template_source},
        "sampling_defaults": sampling_defaults(settings),
    }


def sampling_defaults(settings: Settings) -> dict[str, Any]:
    """What `generation_config.json` sets, under the client's keywords."""
    given = optional_table(locate(settings.model) / "generation_config.json")
    given["max_tokens"] = given.get("max_new_tokens")
    return {name: given[name] for name in _DOCUMENTED if given.get(name) is not None}


def log_unused_defaults(settings: Settings) -> None:
    others = [f"{name} {value}" for name, value in sampling_defaults(settings).items() if value != _DOCUMENTED[name]]
    if others and not settings.server.generation_defaults:
        log.info(
            "generation_config.json has %s; set server.generation_defaults for chat completions and completions "
            "to use that",
            ", ".join(others),
        )
