"""The protocol's tensors. Model configs, the server's parser, this client and the docs follow this table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT64": np.uint64,
    "FP16": np.float16,
    "BF16": np.uint16,  # NumPy has no bfloat16, so its bits travel as they are.
    "FP32": np.float32,
    "BYTES": np.object_,
}


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    dims: str
    """After the batch dimension, separated by spaces. A word stands for any size."""
    meaning: str
    default: bool | int | float | None = None
    aliases: tuple[str, ...] = ()

    @property
    def shape(self) -> list[int]:
        return [int(dim) if dim.isdigit() else -1 for dim in self.dims.split()]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)


def scalar(name: str, datatype: str, meaning: str, default: Any = None, aliases: str = "") -> Tensor:
    return Tensor(name, datatype, "1", meaning, default, tuple(aliases.split()))


PROMPT = (
    scalar("text_input", "BYTES", "Raw prompt. With images and no image marker, it becomes one user turn"),
    scalar("messages", "BYTES", "JSON chat messages; the chat template is applied; never echoed"),
    scalar("add_special_tokens", "BOOL", "Add the tokenizer's BOS, never twice; absent adds it to raw text only"),
    Tensor("input_ids", "INT32", "L", "Token ids. Beside `input_embeds`, -1 marks a row with no id"),
    scalar("input_lengths", "INT32", "Length of the ids or rows without their padding"),
    Tensor("input_embeds", "FP32", "L H", "The final prompt rows"),
    Tensor("input_embeds_fp16", "FP16", "L H", "The same in half precision"),
    Tensor("input_embeds_bf16", "BF16", "L H", "The same in bfloat16"),
    Tensor("position_ids", "INT32", "3 L", "Multimodal RoPE positions, for families that have them"),
    Tensor("layer_embeds", "FP32", "n L H", "Rows added to the outputs of the first n layers"),
)
CHAT = (
    scalar("tools", "BYTES", "JSON list of OpenAI function tools. Calls and reasoning are then parsed from the text"),
    scalar("tool_choice", "BYTES", "`auto` (default), `none`, `required`, or OpenAI's JSON object that names a tool"),
    scalar("parallel_tool_calls", "BOOL", "False allows one call", True),
    scalar("thinking_budget", "INT32", "Reasoning tokens at most; implies `parse_reasoning`"),
    scalar("chat_template_kwargs", "BYTES", "JSON object of template variables, such as `enable_thinking`"),
    scalar("reasoning_effort", "BYTES", "Goes to the template, and sets `enable_thinking`: false for `none`"),
    scalar("add_generation_prompt", "BOOL", "Open the assistant's turn; absent does, unless the last is continued"),
    scalar("continue_final_message", "BOOL", "Leave the last turn open", False),
)
IMAGES = (
    Tensor("image", "BYTES", "n", "Image files: raw, base64 or data URLs"),
    Tensor("image_url_input", "BYTES", "n", "Data URLs, or URLs on the hosts in `server.image_url_hosts`"),
    Tensor("image_bytes_input", "UINT8", "n h w 3", "Decoded RGB pixels"),
    Tensor("image_input", "FP16", "n 3 h w", "Pixels already resized and normalised"),
)
FUSING = (
    Tensor("image_features", "FP32", "rows H", "Your own image rows; they fill image markers and ids of -1"),
    Tensor("prompt_embedding_table", "FP16", "rows H", "The id `vocab_size + i` takes row i"),
    Tensor("text_weights", "FP32", "L", "Row = text weight x token row + feature weight x feature row"),
    Tensor("feature_weights", "FP32", "L", "Comes with `text_weights`"),
)
EDITS = (
    scalar("embedding_overlay", "BYTES", "Name of an overlay in `embeddings.overlay_dir`"),
    Tensor("embedding_override_ids", "INT32", "n", "Ids whose table rows are replaced for this request"),
    Tensor("embedding_override_rows", "FP32", "n H", "Their new rows"),
    Tensor("embedding_add_ids", "INT32", "n", "Ids whose table rows are shifted for this request"),
    Tensor("embedding_add_rows", "FP32", "n H", "What is added to them"),
)
STOPPING = (
    scalar("max_tokens", "INT32", "New tokens at most, cut to what the context holds", None, "request_output_len"),
    scalar("min_tokens", "INT32", "New tokens before an end token or stop word counts", 0, "min_length"),
    scalar("end_id", "INT32", "The end token, or -1 for none; absent is the model's own"),
    Tensor("stop_token_ids", "INT32", "n", "More end tokens; -1 pads a batch"),
    Tensor("stop_words", "BYTES", "n", "Matched as text, that of special tokens included"),
    scalar("include_stop_str_in_output", "BOOL", "The stop word stays in the text", True),
    Tensor("stop_words_list", "INT32", "2 n", "Runs of ids that end the answer, as a word list"),
)
SAMPLING = (
    scalar("temperature", "FP32", "0 is greedy. Alone, it does not turn sampling on", 1.0),
    scalar("top_k", "INT32", "0 keeps every token. With `top_p` and `min_p` also 0: greedy", 0, "runtime_top_k"),
    scalar("top_p", "FP32", "0 and 1 keep every token", 0.0, "runtime_top_p"),
    scalar("min_p", "FP32", "Drops tokens below this share of the best one's probability", 0.0),
    scalar("seed", "UINT64", "The same seed gives the same answer", 0, "random_seed"),
    scalar("repetition_penalty", "FP32", "Scales down the logits of tokens seen before", 1.0),
    scalar("presence_penalty", "FP32", "Subtracted from the logits of tokens seen before", 0.0),
    scalar("frequency_penalty", "FP32", "Subtracted once for each time a token was seen", 0.0),
    scalar("penalty_scope", "BYTES", "`all` (default) counts the prompt's ids too; `generated` does not"),
    Tensor("bad_words", "BYTES", "n", "Words that are never generated, with or without a leading space"),
    Tensor("bad_words_list", "INT32", "2 n", "Runs of ids that are never generated, as a word list"),
    Tensor("embedding_bias", "FP32", "V", "Added to the logits"),
    Tensor("embedding_bias_words", "BYTES", "n", "Words whose tokens get a bias"),
    Tensor("embedding_bias_weights", "FP32", "n", "One bias for each word"),
    Tensor("logit_bias_ids", "INT32", "n", "Ids that get a bias"),
    Tensor("logit_bias_weights", "FP32", "n", "One bias for each id"),
    scalar("guided_decoding_guide_type", "BYTES", "`json`, `json_schema`, `regex`, `ebnf_grammar` or `choice`"),
    scalar("guided_decoding_guide", "BYTES", "The schema, pattern, grammar, or JSON list of choices"),
    scalar("guided_decoding_strict", "BOOL", "Refuse a schema with a keyword that cannot be enforced", False),
    scalar("num_return_sequences", "INT32", "Samples, or best beams; absent is `beam_width`"),
    scalar("beam_width", "INT32", "Above 1: beam search, whose answers arrive whole", 1),
    scalar("length_penalty", "FP32", "Power of the length that divides a beam's score", 0.0, "len_penalty"),
)
SPECULATION = (
    scalar("num_draft_tokens", "INT32", "0 is plain decoding; absent lets the server choose"),
    scalar(
        "prediction",
        "BYTES",
        "Text that the answer may repeat. It serves as drafts, and never changes the answer",
    ),
    Tensor("draft_input_ids", "INT32", "k", "Your own drafts; the answer is those accepted and one token"),
    Tensor("draft_logits", "FP32", "k V", "Their logits, which select the ratio test"),
    scalar("use_draft_logits", "BOOL", "With `draft_input_ids`: whether to use the ratio test"),
    scalar("draft_acceptance_threshold", "FP32", "Fixed bar for the ratio test; absent draws it"),
    scalar("use_draft_model", "BOOL", "Answer with the draft model instead of the target", False),
)
ADAPTERS = (scalar("lora", "BYTES", "Answer with the adapter of this name in `lora.adapter_dir`"),)
SCHEDULING = (
    scalar("priority", "INT32", "Lower is served sooner and preempted later", 0),
    scalar("cache_salt", "BYTES", "Only requests with the same salt share cached prefixes and image features"),
)
RETURNS = (
    scalar("stream", "BOOL", "Send the answer in pieces", False, "streaming"),
    scalar("exclude_input_in_output", "BOOL", "Leave the prompt out; absent follows the server's setting"),
    scalar("accumulate_tokens", "BOOL", "Stream the whole text so far; absent follows the server's setting"),
    scalar("single_response", "BOOL", "Put all rows and sequences in one response", False),
    scalar("parse_reasoning", "BOOL", "Move reasoning to `reasoning_output`, and start a guide after it", False),
    scalar("skip_special_tokens", "BOOL", "Leave special tokens out of the text", True),
    scalar("return_end_token", "BOOL", "Keep the end token in `output_ids` and the outputs for each token", False),
    scalar("prompt_logprobs", "INT32", "Adds the prompt's scores, with this many alternatives; allows `max_tokens` 0"),
    scalar("return_log_probs", "BOOL", "Adds `cum_log_probs` and `output_log_probs`", False),
    scalar("num_top_log_probs", "INT32", "Adds this many likeliest tokens at each position", 0),
    scalar("return_token_bytes", "BOOL", "Adds `output_token_bytes` and `top_token_bytes`", False),
    scalar("return_context_logits", "BOOL", "Adds `context_logits`", False),
    scalar("return_generation_logits", "BOOL", "Adds `generation_logits`", False),
    scalar("return_num_input_tokens", "BOOL", "Adds `num_input_tokens`", False),
    scalar("return_num_output_tokens", "BOOL", "Adds `num_output_tokens`", False),
    scalar("return_perf_metrics", "BOOL", "Adds the performance outputs", False),
)
CONTROL = (
    scalar("stop", "BOOL", "Cancels the running requests that have this request's id", False),
    scalar("return_status", "BOOL", "Answers with `status` instead of generating", False),
    scalar("return_model_info", "BOOL", "Answers with `model_info` instead of generating", False),
    scalar("tokenize", "BOOL", "Answers with the prompt's ids in `output_ids`, however many they are", False),
    scalar("detokenize", "BOOL", "Answers with the text of `input_ids` in `text_output`", False),
    scalar("open_feed", "BYTES", "Opens the feed with this secret id, whose responses hold `previews`"),
    scalar("feed", "BYTES", "The feed that may preview this stream's tokens; the request needs an id"),
)
FROM_MESSAGES = scalar("from_messages", "BOOL", "The ids are a rendered chat, so are never echoed", False)
WITHOUT_EFFECT = (
    scalar("pad_id", "INT32", "Outputs are padded with -1"),
    scalar("prompt_vocab_size", "INT32", "The table's shape gives its row count"),
    scalar("prompt_table_extra_id", "UINT64", "Caches are keyed on the rows themselves"),
    Tensor("prompt_table_extra_ids", "UINT64", "L", "Caches are keyed on the rows themselves"),
)
REFUSED = (
    scalar("decoder_text_input", "BYTES", "Encoder-decoder models are not served"),
    Tensor("video_bytes_input", "UINT8", "n h w 3", "Video is not read; send frames as images"),
    scalar("lora_task_id", "UINT64", "Put the adapter in `lora.adapter_dir`, and name it in `lora`"),
    Tensor("lora_weights", "FP16", "n m", "Put the adapter in `lora.adapter_dir`, and name it in `lora`"),
    Tensor("lora_config", "INT32", "n 3", "Put the adapter in `lora.adapter_dir`, and name it in `lora`"),
)
DECODING = (*STOPPING, *SAMPLING, *SPECULATION, *ADAPTERS, *SCHEDULING, *RETURNS, *WITHOUT_EFFECT, *REFUSED)
INPUTS = {
    tensor.name: tensor for tensor in (*PROMPT, FROM_MESSAGES, *CHAT, *IMAGES, *FUSING, *EDITS, *DECODING, *CONTROL)
}

EVERY_RESPONSE = (
    Tensor("text_output", "BYTES", "beams", "The text; it has no batch dimension"),
    Tensor("output_ids", "INT32", "beams T", "The ids, padded with -1; the end token is left out"),
)
LAST_RESPONSE = (
    Tensor("finish_reason", "BYTES", "beams", "`stop`, `length`, or `tool_calls` for a stop after calls"),
    Tensor("stop_reason", "BYTES", "beams", "JSON: the stop word, or the id from `stop_token_ids`, if one ended it"),
    Tensor("total_draft_tokens", "INT32", "beams", "Drafts verified"),
    Tensor("total_accepted_draft_tokens", "INT32", "beams", "Drafts accepted"),
    Tensor("num_rounds", "INT32", "beams", "Target passes after the prompt's"),
    Tensor("sequence_length", "INT32", "beams", "Length of this response's `output_ids` without padding"),
    scalar("batch_index", "INT32", "Row of the request; in every response if there are several"),
    scalar("sequence_index", "INT32", "Which sample; in every response if there are several"),
)
PARSED = (
    Tensor("reasoning_output", "BYTES", "beams", "The reasoning, which `text_output` then lacks"),
    Tensor("tool_calls", "BYTES", "beams", "JSON: `[id, name, arguments as JSON text]` for each whole call"),
    Tensor("num_reasoning_tokens", "INT32", "beams", "In a sequence's last response"),
)
PROMPT_SCORES = (
    Tensor("prompt_score_ids", "INT32", "L n", "At each position: the prompt's id, then the likeliest, best first"),
    Tensor("prompt_log_probs", "FP32", "L n", "Their log-probabilities; NaN at position 0, and for an id of -1"),
    Tensor("prompt_ranks", "INT32", "L", "The rank of the prompt's id, from 1; 0 where it has no score"),
    Tensor("prompt_token_bytes", "BYTES", "L n", "The bytes of `prompt_score_ids`"),
)
ON_REQUEST = (
    Tensor("cum_log_probs", "FP32", "beams", "Log-probability of the answer so far"),
    Tensor("output_log_probs", "FP32", "beams T", "Log-probability of each new token"),
    Tensor("top_log_prob_ids", "INT32", "beams T k", "The likeliest ids at each position, best first"),
    Tensor("top_log_probs", "FP32", "beams T k", "Their log-probabilities"),
    Tensor("output_token_bytes", "BYTES", "beams T", "The bytes of each new token"),
    Tensor("top_token_bytes", "BYTES", "beams T k", "The bytes of `top_log_prob_ids`"),
    Tensor("context_logits", "FP32", "L V", "Logits at each prompt position"),
    Tensor("generation_logits", "FP32", "beams T V", "Logits at each new token"),
    scalar("num_input_tokens", "INT32", "Prompt length, image rows included"),
    scalar("num_cached_tokens", "INT32", "With `num_input_tokens`: those found in the prefix cache, if any were"),
    Tensor("num_output_tokens", "INT32", "beams", "New tokens in the whole answer"),
    scalar(
        "status",
        "BYTES",
        "JSON: the model, its sizes and `kv_cache_dtype`, whether it is `exact`, requests in flight and counters",
    ),
    scalar("model_info", "BYTES", "JSON: the context length, tokenizer, formats and sampling defaults"),
    scalar("previews", "BYTES", "JSON: for each stream, `[request id, tokens before, text, ids, reasoning?, calls?]`"),
)
PERFORMANCE = (
    Tensor("acceptance_rate", "FP32", "beams", "Accepted drafts over verified drafts"),
    Tensor("kv_cache_alloc_new_blocks", "INT32", "beams", "Cache blocks filled"),
    Tensor("kv_cache_reused_blocks", "INT32", "beams", "Cache blocks found in the prefix cache"),
    Tensor("kv_cache_alloc_total_blocks", "INT32", "beams", "Their sum"),
    Tensor("arrival_time_ns", "INT64", "beams", "When the request came, on the server's monotonic clock"),
    Tensor("first_scheduled_time_ns", "INT64", "beams", "When it left the queue"),
    Tensor("first_token_time_ns", "INT64", "beams", "When its first token was made"),
    Tensor("last_token_time_ns", "INT64", "beams", "When its last token was made"),
)
OUTPUTS = {
    tensor.name: tensor
    for tensor in (*EVERY_RESPONSE, *LAST_RESPONSE, *PARSED, *PROMPT_SCORES, *ON_REQUEST, *PERFORMANCE)
}


def name_in_encode(name: str) -> str:
    """`encode` returns these tensors, and an ensemble's inputs and outputs cannot share a name."""
    is_returned = name.startswith("input_") or name in ("position_ids", "layer_embeds", "from_messages")
    return f"given_{name}" if is_returned else name
