"""Answers, and how they are read from output tensors."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

import numpy as np

from draftline_client.tensors import PARSED, PROMPT_SCORES

_COUNTS = {
    "draft_tokens": "total_draft_tokens",
    "accepted_draft_tokens": "total_accepted_draft_tokens",
    "rounds": "num_rounds",
}
_PER_TOKEN = {
    "log_probs": "output_log_probs",
    "token_bytes": "output_token_bytes",
    "top_token_bytes": "top_token_bytes",
}


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON text."""


@dataclass(slots=True)
class TokenScore:
    """A prompt token, or an alternative to one. The first token, and a row without an id, have no score."""

    id: int
    data: bytes
    log_prob: float | None = None
    rank: int | None = None
    top: list["TokenScore"] = field(default_factory=list)
    """The likeliest tokens at this position, best first."""


@dataclass(slots=True)
class Chunk:
    """New tokens of one sequence. The counts come with `finish_reason`, in the sequence's last chunk."""

    text: str
    token_ids: list[int]
    sequence_index: int = 0
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    prompt_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    rounds: int = 0
    """Target passes after the prompt's."""
    log_probs: list[float] | None = None
    top_log_probs: list[dict[int, float]] | None = None
    token_bytes: list[bytes] | None = None
    top_token_bytes: list[list[bytes]] | None = None
    context_logits: np.ndarray | None = None
    generation_logits: np.ndarray | None = None
    _: KW_ONLY
    reasoning: str = ""
    """Empty unless the request has `tools`, `parse_reasoning` or `thinking_budget`. It comes before `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Whole calls only."""
    stop_reason: str | int | None = None
    """The stop word, or the id from `stop_token_ids`, that ended the sequence."""
    cached_tokens: int = field(default=0, compare=False)
    """Those of `prompt_tokens` that came from the prefix cache. A repeated answer is equal all the same."""
    reasoning_tokens: int = 0
    prompt_scores: list[TokenScore] | None = None
    """With `prompt_logprobs`, in the sequence's first chunk."""


@dataclass(slots=True)
class Answer(Chunk):
    """A whole sequence. With several samples or beams it is the first, and `others` holds the rest."""

    others: list["Answer"] = field(default_factory=list)

    @property
    def sequences(self) -> list["Answer"]:
        return [self, *self.others]

    @property
    def tokens_per_round(self) -> float:
        """1 without speculation."""
        return 1 + self.accepted_draft_tokens / self.rounds if self.rounds else 1.0


def wanted_outputs(inputs: Mapping[str, np.ndarray]) -> list[str]:
    """Naming the outputs spares the server the ones that only older clients read."""

    def asked(name: str) -> bool:
        return name in inputs and bool(inputs[name].item())

    names = ["text_output", "output_ids", "finish_reason", "num_input_tokens", "num_cached_tokens", *_COUNTS.values()]
    if "stop_words" in inputs or "stop_token_ids" in inputs:
        names.append("stop_reason")
    if "tools" in inputs or "thinking_budget" in inputs or asked("parse_reasoning"):
        names += [tensor.name for tensor in PARSED]
    if "prompt_logprobs" in inputs:
        names += [tensor.name for tensor in PROMPT_SCORES]
    names += ["top_log_prob_ids", "top_log_probs"] * asked("num_top_log_probs")
    names += ["output_token_bytes", "top_token_bytes"] * asked("return_token_bytes")
    names += ["output_log_probs"] * asked("return_log_probs")
    names += [name for name in ("context_logits", "generation_logits") if asked(f"return_{name}")]
    if asked("num_return_sequences") or asked("beam_width"):
        names += ["sequence_index", "sequence_length", "num_output_tokens"]
    return names


def read_chunks(outputs: Mapping[str, np.ndarray]) -> list[Chunk]:
    """One chunk, or one for each beam."""
    texts, ids = outputs["text_output"], outputs["output_ids"][0].tolist()
    chunks = [Chunk(text.decode(), beam_ids) for text, beam_ids in zip(texts, ids, strict=True)]
    if len(outputs) > 2:
        for beam, chunk in enumerate(chunks):
            _read_details(chunk, outputs, beam, is_padded=len(chunks) > 1)
    return chunks


def _read_details(chunk: Chunk, outputs: Mapping[str, np.ndarray], beam: int, is_padded: bool) -> None:
    new = slice(None)
    if is_padded:
        del chunk.token_ids[outputs["sequence_length"][0, beam] :]
        new = slice(outputs["num_output_tokens"][0, beam])
    chunk.sequence_index = beam + (outputs["sequence_index"].item() if "sequence_index" in outputs else 0)
    if "finish_reason" in outputs:
        chunk.finish_reason = outputs["finish_reason"][0, beam].decode()
        chunk.prompt_tokens = outputs["num_input_tokens"].item()
        chunk.cached_tokens = outputs["num_cached_tokens"].item()
        for attribute, name in _COUNTS.items():
            setattr(chunk, attribute, int(outputs[name][0, beam]))
    if "stop_reason" in outputs:
        chunk.stop_reason = json.loads(outputs["stop_reason"][0, beam] or "null")
    if "reasoning_output" in outputs:
        chunk.reasoning = outputs["reasoning_output"][0, beam].decode()
    if "tool_calls" in outputs:
        chunk.tool_calls = [ToolCall(*call) for call in json.loads(outputs["tool_calls"][0, beam] or "[]")]
    if "num_reasoning_tokens" in outputs:
        chunk.reasoning_tokens = int(outputs["num_reasoning_tokens"][0, beam])
    if "prompt_ranks" in outputs:
        columns = (outputs[tensor.name][0].tolist() for tensor in PROMPT_SCORES)
        chunk.prompt_scores = list(map(_token_score, *columns))
    for attribute, name in _PER_TOKEN.items():
        if name in outputs:
            setattr(chunk, attribute, outputs[name][0, beam, new].tolist())
    if "top_log_probs" in outputs:
        ids, values = (outputs[name][0, beam, new].tolist() for name in ("top_log_prob_ids", "top_log_probs"))
        chunk.top_log_probs = [
            {id_: value for id_, value in zip(*position, strict=True) if id_ >= 0}
            for position in zip(ids, values, strict=True)
        ]
    if "generation_logits" in outputs and outputs["generation_logits"].size:
        chunk.generation_logits = outputs["generation_logits"][0, beam, new]
    if "context_logits" in outputs:
        chunk.context_logits = outputs["context_logits"][0]


def _token_score(ids: list[int], log_probs: list[float], rank: int, spellings: list[bytes]) -> TokenScore:
    if not rank:
        return TokenScore(ids[0], spellings[0])
    top = [TokenScore(ids[place], spellings[place], log_probs[place], place) for place in range(1, len(ids))]
    return TokenScore(ids[0], spellings[0], log_probs[0], rank, top)


def join_chunks(chunks: Iterable[Chunk]) -> Answer:
    by_sequence: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        by_sequence.setdefault(chunk.sequence_index, []).append(chunk)
    first, *others = (_join(by_sequence[index]) for index in sorted(by_sequence))
    first.others = others
    return first


def _join(chunks: list[Chunk]) -> Answer:
    def joined(name: str) -> Any:
        parts = [part for chunk in chunks if (part := getattr(chunk, name)) is not None]
        if name in ("text", "reasoning"):
            return "".join(parts)
        if parts and isinstance(parts[0], list):
            return [item for part in parts for item in part]
        if parts and isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        return getattr(chunks[-1], name)

    return Answer(**{attribute.name: joined(attribute.name) for attribute in fields(Chunk)})
