"""One answer in the making, as the host knows it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from draftline.engine.output import FinishReason, Listener, Usage
from draftline.engine.request import Request, Returns
from draftline.kernels.records import PAGE

if TYPE_CHECKING:
    from draftline.engine.sampling.guides import GuideState


@dataclass(eq=False)
class Sequence:
    request: Request
    index: int
    listener: Listener
    max_tokens: int
    end_ids: frozenset[int]
    block_hashes: Callable[[np.ndarray], list[bytes]]
    draft_limit: int = 0
    is_adaptive: bool = False
    """Whether the engine picks the draft length."""
    guide: "GuideState | None" = None
    usage: Usage = field(default_factory=Usage)
    fills_draft_cache: bool = False
    tokens: list[int] = field(default_factory=list)
    """The answer so far. Rounds in flight are ahead of it."""
    is_done: bool = False

    slot: int = -1
    blocks: list[int] = field(default_factory=list)
    edit_set: int = 0
    num_computed_tokens: int = 0
    """Prompt rows that are cached, or scheduled to be."""
    in_flight: int = 0
    """Launched rounds that will each add at least one token."""
    proposed: int = 0
    """How many drafts the drafter was last asked for."""
    skipped: int = 0
    """Tokens that the drafter's cache lacks, because they came while it was idle."""
    draft_pages: list[int] = field(default_factory=list)
    """Which of `blocks` the drafter uses: all but the reused ones that it did not fill."""
    drafted_blocks: int | None = None
    """Once the drafter has been idle: how many blocks it had surely filled by then."""
    constants: dict[str, Any] = field(default_factory=dict)
    """Device tensors made once for this request's controls."""
    context_logits: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        request = self.request
        self.prompt_length = len(request.prompt)
        self.given_length = 0 if request.prompt.rows is None else len(request.prompt.rows)
        self.prefill_length = self.prompt_length - (request.client_drafts is not None)
        """A client's drafts are verified together with the prompt's last row."""
        self.is_scored = request.returns != Returns()
        self._always_controlled = bool(
            request.penalties.active or request.logit_bias or request.bad_ids or self.guide
        ) or (request.client_drafts is not None and request.client_drafts.logits is not None)

    @property
    def is_controlled(self) -> bool:
        return self._always_controlled or (len(self.tokens) < self.request.min_tokens and bool(self.end_ids))

    @property
    def can_decode(self) -> bool:
        if self.num_computed_tokens < self.prefill_length or len(self.tokens) + self.in_flight >= self.max_tokens:
            return False
        # A guide's masks need the latest tokens, so it sits a round out rather than hold up the batch.
        return not (self.in_flight and (self.guide or self.request.client_drafts))

    def pass_drafter_by(self) -> None:
        """For each round that leaves the drafter idle, which adds one token."""
        if self.fills_draft_cache:
            self.skipped += 1
            if self.drafted_blocks is None:
                self.drafted_blocks = (self.prompt_length + len(self.tokens) - 1) // PAGE

    def append(self, accepted: list[int]) -> tuple[list[int], FinishReason | None]:
        """Takes a round's tokens up to the first reason to stop, as if they had come one by one."""
        start, reason = len(self.tokens), None
        for token in accepted:
            if reason := self._append_one(token):
                break
        if self.request.client_drafts:
            reason = reason or "length"
        return self.tokens[start:], reason

    def _append_one(self, token: int) -> FinishReason | None:
        if token in self.end_ids:
            return "stop"
        self.tokens.append(token)
        for word in self.request.stop_ids:
            if word[-1] == token and tuple(self.tokens[-len(word) :]) == word:
                return "stop"
        return "length" if len(self.tokens) == self.max_tokens else None
