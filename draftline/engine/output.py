"""What the engine reports back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]


@dataclass
class Usage:
    """Running totals for one sequence. Times are `time.monotonic_ns()`."""

    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    rounds: int = 0
    """Target passes after the prompt's."""
    reused_blocks: int = 0
    new_blocks: int = 0
    arrival_ns: int = 0
    first_scheduled_ns: int = 0
    first_token_ns: int = 0
    last_token_ns: int = 0


class PromptScores(NamedTuple):
    """By position. Column 0 is the prompt's own token; the likeliest follow, best first."""

    ids: np.ndarray
    log_probs: np.ndarray
    ranks: np.ndarray
    """Of the prompt's token, from 1. The first position and rows without an id have 0, and NaN as their score."""


@dataclass(slots=True)
class Update:
    """The new tokens of one sequence. Each optional field has one entry per token, if it was asked for."""

    sequence_index: int
    token_ids: list[int]
    usage: Usage
    finish_reason: FinishReason | None = None
    log_probs: list[float] | None = None
    top_log_probs: list[dict[int, float]] | None = None
    generation_logits: np.ndarray | None = None
    context_logits: np.ndarray | None = None
    """float32 [prompt, V], in a sequence's first update."""
    prompt_scores: PromptScores | None = None
    """In a sequence's first update."""
    end_token: int | None = None
    """In the last update, if one ended the sequence."""


Listener = Callable[[Update | Exception], None]
"""Runs on the loop's thread, so it should only enqueue. An exception ends the whole request."""


@dataclass
class EngineStats:
    """A snapshot. Counts of events are totals since the start."""

    waiting: int = 0
    running: int = 0
    total_blocks: int = 0
    used_blocks: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    sequence_rounds: int = 0
    preemptions: int = 0
    draft_length: int = 0
    """The latest for requests that leave it to the server."""
    drafted_by_position: list[int] = field(default_factory=list)
    accepted_by_position: list[int] = field(default_factory=list)
