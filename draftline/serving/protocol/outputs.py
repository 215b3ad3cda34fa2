"""Packs the parts of an answer into the output tensors of one response."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from draftline.kernels.records import PAGE
from draftline.serving.output.answers import Part, SequenceAnswer
from draftline.serving.protocol.entries import Values, pad, strings
from draftline_client.tensors import DTYPES, OUTPUTS, PROMPT_SCORES

_PADDING = {"output_ids": -1, "top_log_prob_ids": -1, "prompt_score_ids": -1}
_BY_PROMPT_POSITION = frozenset({"context_logits", *(tensor.name for tensor in PROMPT_SCORES)})
_ONE_PER_ENTRY = _BY_PROMPT_POSITION | {"batch_index", "sequence_index", "num_input_tokens", "num_cached_tokens"}
_DTYPES = {name: DTYPES[tensor.datatype] for name, tensor in OUTPUTS.items()}


def pack(
    entries: Sequence[Sequence[SequenceAnswer]], wanted: Collection[str], is_labelled: bool, arrival_ns: int
) -> Values:
    """Takes what each sequence has gathered. `is_labelled` adds the indices that tell responses apart."""
    if len(entries) == len(entries[0]) == 1:
        values = _values(entries[0][0], is_labelled, arrival_ns)
        return {name: _lone(name, value) for name, value in values.items() if name in wanted}
    grid = [[_values(answer, is_labelled, arrival_ns) for answer in entry] for entry in entries]
    names = {name for entry in grid for values in entry for name in values if name in wanted}
    names -= _ONE_PER_ENTRY.difference(*(entry[0] for entry in grid))
    return {name: _stacked(name, [[values.get(name) for values in entry] for entry in grid]) for name in names}


def _lone(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value, _DTYPES[name])
    return array[None] if name == "text_output" or name in _BY_PROMPT_POSITION else array[None, None]


def _stacked(name: str, grid: list[list[Any]]) -> np.ndarray:
    if name == "text_output":
        return strings(*(text for entry in grid for text in entry))

    def stack(values: list[Any]) -> np.ndarray | None:
        arrays = [None if value is None else np.asarray(value, _DTYPES[name]) for value in values]
        return pad(arrays, fill) if any(array is not None for array in arrays) else None

    fill = _PADDING.get(name, b"" if _DTYPES[name] is np.object_ else 0)
    stacked = pad([stack(entry[:1] if name in _ONE_PER_ENTRY else entry) for entry in grid], fill)
    return stacked[:, 0] if name in _BY_PROMPT_POSITION else stacked


def _values(answer: SequenceAnswer, is_labelled: bool, arrival_ns: int) -> dict[str, Any]:
    part = answer.take()
    values: dict[str, Any] = {"text_output": part.text.encode(), "output_ids": part.echoed_ids + part.ids}
    values |= _details(answer, part)
    if part.reasoning:
        values["reasoning_output"] = part.reasoning.encode()
    if part.calls:
        values["tool_calls"] = json.dumps(part.calls).encode()
    if is_labelled or answer.finish_reason:
        values |= {"batch_index": answer.entry_index, "sequence_index": answer.index}
    if answer.finish_reason:
        values = _zeros_for_old_clients(answer) | values | _totals(answer, part)
        if answer.delivery.perf_metrics:
            values |= _performance(answer, arrival_ns)
    return values


def _details(answer: SequenceAnswer, part: Part) -> dict[str, Any]:
    returns = answer.request.returns
    values: dict[str, Any] = {}
    if returns.log_probs:
        values |= {"cum_log_probs": answer.cum_log_prob, "output_log_probs": part.log_probs}
    if part.top_log_probs:
        tops = [sorted(top.items(), key=lambda item: -item[1]) for top in part.top_log_probs]
        values["top_log_prob_ids"] = pad([np.array([id_ for id_, _ in top], np.int32) for top in tops], -1)
        values["top_log_probs"] = pad([np.array([value for _, value in top]) for top in tops], -np.inf)
    if answer.delivery.token_bytes and part.ids:
        values["output_token_bytes"] = list(map(answer.tokenizer.token_bytes.with_special, part.ids))
        if part.top_log_probs:
            values["top_token_bytes"] = _spelled(answer, values["top_log_prob_ids"])
    if (scores := part.prompt_scores) is not None:
        values |= {"prompt_score_ids": scores.ids, "prompt_log_probs": scores.log_probs, "prompt_ranks": scores.ranks}
        values["prompt_token_bytes"] = _spelled(answer, scores.ids)
    if returns.generation_logits:
        values["generation_logits"] = part.generation_logits or np.zeros((0, answer.tokenizer.size))
    if part.context_logits is not None:
        values["context_logits"] = part.context_logits
    return values


def _spelled(answer: SequenceAnswer, ids: np.ndarray) -> list[list[bytes]]:
    return [list(map(answer.tokenizer.token_bytes.with_special, row)) for row in ids.tolist()]


def _totals(answer: SequenceAnswer, part: Part) -> dict[str, Any]:
    values = {
        "finish_reason": str(answer.finish_reason).encode(),
        "total_draft_tokens": answer.usage.draft_tokens,
        "total_accepted_draft_tokens": answer.usage.accepted_draft_tokens,
        "num_rounds": answer.usage.rounds,
        "sequence_length": len(part.echoed_ids) + len(part.ids),
    }
    if answer.stop_reason is not None:
        values["stop_reason"] = json.dumps(answer.stop_reason).encode()
    if answer.parser:
        values["num_reasoning_tokens"] = answer.parser.reasoning_tokens
    if answer.delivery.num_input_tokens:
        values["num_input_tokens"] = len(answer.request.prompt)
        if answer.usage.reused_blocks:  # Each tensor costs the loop's interpreter time.
            values["num_cached_tokens"] = answer.usage.reused_blocks * PAGE
    if answer.delivery.num_output_tokens:
        values["num_output_tokens"] = answer.token_count
    return values


def _zeros_for_old_clients(answer: SequenceAnswer) -> dict[str, Any]:
    """Clients of TensorRT-LLM 0.11 read these four whether they asked for them or not."""
    zeros = {"cum_log_probs": 0, "output_log_probs": [0], "generation_logits": [[0]]}
    return zeros if answer.request.returns.context_logits else zeros | {"context_logits": [[0]]}


def _performance(answer: SequenceAnswer, arrival_ns: int) -> dict[str, Any]:
    usage = answer.usage
    return {
        "acceptance_rate": usage.accepted_draft_tokens / max(usage.draft_tokens, 1),
        "kv_cache_alloc_new_blocks": usage.new_blocks,
        "kv_cache_reused_blocks": usage.reused_blocks,
        "kv_cache_alloc_total_blocks": usage.new_blocks + usage.reused_blocks,
        "arrival_time_ns": arrival_ns,
        "first_scheduled_time_ns": usage.first_scheduled_ns,
        "first_token_time_ns": usage.first_token_ns,
        "last_token_time_ns": usage.last_token_ns,
    }
