"""The formats of models that were trained to chat, but keep the format in their code instead of a template."""

from pathlib import Path

from draftline.models.files.formats import optional_table

_VICUNA = (
    "{% if messages[0].role not in ('system', 'developer') %}"
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions. {% endif %}"
    "{% for message in messages %}"
    "{% if message.role in ('system', 'developer') %}{{ message.content + ' ' }}"
    "{% elif message.role == 'user' %}{{ 'USER: ' + message.content + ' ' }}"
    "{% elif message.role == 'assistant' %}{{ 'ASSISTANT: ' + message.content + eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_QWEN = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}"
    "{% endif %}{% for message in messages if message.role in ('system', 'user', 'assistant') %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_PHI3_CHAT = (
    "{{ bos_token }}{% for message in messages if message.role in ('system', 'user', 'assistant') %}"
    "{{ '<|' + message.role + '|>\n' + message.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)


def supplied_template(folder: Path) -> str | None:
    config = optional_table(folder / "config.json")
    if "mm_vision_tower" in config:  # Original LLaVA.
        return _VICUNA
    if config.get("template") == "phi3-chat":  # InternVL2-4B.
        return _PHI3_CHAT
    if config.get("model_type") == "qwen":
        is_base_model = optional_table(folder / "generation_config.json").get("chat_format") == "raw"
        return None if is_base_model else _QWEN
    return None
