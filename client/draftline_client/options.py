"""The keyword arguments of `generate` and `stream`. None always means "not given"."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Array = Any
"""A NumPy array, a torch tensor or nested lists, without a batch dimension."""
Image = bytes | str | os.PathLike[str] | Any
"""A file's bytes, its path, a data or http(s) URL, or a PIL image."""


class PromptOptions(TypedDict, total=False):
    messages: Sequence[Mapping[str, Any]] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    add_special_tokens: bool | None
    images: Sequence[Image] | None
    input_ids: Array
    input_embeds: Array
    position_ids: Array
    layer_embeds: Array
    image_features: Array
    prompt_embedding_table: Array
    text_weights: Array
    feature_weights: Array
    embedding_overlay: str | None
    embedding_override_ids: Array
    embedding_override_rows: Array
    embedding_add_ids: Array
    embedding_add_rows: Array


class Options(PromptOptions, total=False):
    max_tokens: int | None
    min_tokens: int | None
    end_id: int | None
    ignore_eos: bool | None
    stop_words: Sequence[str] | None
    stop_ids: Sequence[Sequence[int]] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    parse_reasoning: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_scope: Literal["all", "generated"] | None
    bad_words: Sequence[str] | None
    bad_ids: Sequence[Sequence[int]] | None
    logit_bias: Mapping[int, float] | None
    word_bias: Mapping[str, float] | None
    json: bool | None
    json_schema: Mapping[str, Any] | str | None
    strict: bool | None
    choice: Sequence[str] | None
    regex: str | None
    grammar: str | None
    num_return_sequences: int | None
    beam_width: int | None
    length_penalty: float | None
    num_draft_tokens: int | None
    prediction: str | None
    draft_input_ids: Array
    draft_logits: Array
    draft_acceptance_threshold: float | None
    use_draft_model: bool | None
    lora: str | None
    request_id: str | None
    priority: int | None
    cache_salt: str | None
    echo: bool | None
    skip_special_tokens: bool | None
    return_end_token: bool | None
    prompt_logprobs: int | None
    return_cached_tokens: bool | None
    return_log_probs: bool | None
    num_top_log_probs: int | None
    return_token_bytes: bool | None
    return_context_logits: bool | None
    return_generation_logits: bool | None
