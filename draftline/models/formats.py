"""What a checkpoint's small files say of its format. Loads no torch."""

from typing import Any


def config_tables(config: dict[str, Any]) -> list[dict[str, Any]]:
    """`config.json`, then the language model's table in it, if it has one."""
    return [config, *(config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict))]
