"""One answer in the making, as the host knows it. Plain data: its tensors are in the batch state."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from draftline.engine.output import FinishReason, Listener, PromptScores, Update, Usage
from draftline.engine.request import Request, Returns
from draftline.kernels.records import PAGE

if TYPE_CHECKING:
    from draftline.engine.sampling.guides import GuideState
    from draftline.engine.sampling.logits_processors import LogitsProcessors
    from draftline.engine.scheduling.suffix_match import SuffixMatch
    from draftline.models.adapters.adapter import Adapter


class Mark(NamedTuple):
    """Where the device copies a hybrid's recurrent state for the prefix cache, and to which row."""

    position: int = 0
    row: int = 0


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
    fills_draft_cache: bool = False
    processors: "LogitsProcessors | None" = None
    guide: "GuideState | None" = None
    usage: Usage = field(default_factory=Usage)
    adapter: "Adapter | None" = None
    """As it was when the request came, whatever becomes of its files."""
    tokens: list[int] = field(default_factory=list)
    """The answer so far. Rounds in flight are ahead of it."""
    is_done: bool = False
    end_token: int | None = None

    def __post_init__(self) -> None:
        request = self.request
        self.priority: float = request.priority
        self.prompt_length = len(request.prompt)
        self.given_length = 0 if request.prompt.rows is None else len(request.prompt.rows)
        self.is_scored = request.returns != Returns()
        self.is_controlled = bool(self.processors or self.guide or self.is_scored)
        self.match: SuffixMatch | None = None
        self.is_copying = bool(self.draft_limit and request.prediction)
        """Whether its match is followed in every round."""
        self.opening = self._forced_opening()
        """It is prefilled with the prompt, and handed out with the first token that the model chooses."""
        self.tokens += self.opening
        self.rewind()

    def _forced_opening(self) -> list[int]:
        """None where the request needs the model's opinion of each token."""
        request = self.request
        if not self.guide or self.is_scored or self.processors or request.client_drafts or request.beam_width > 1:
            return []
        stoppers = self.end_ids.union(word[-1] for word in request.stop_ids)
        return self.guide.take_forced(max(self.max_tokens - 1, 0), stoppers)

    def rewind(self) -> None:
        """Forgets all that a slot and its blocks held. The next prefill reads the prompt and the answer so far."""
        self.prefill_ids = self.text()
        self.prefill_length = len(self.prefill_ids) - (self.request.client_drafts is not None)
        """A client's drafts are verified together with the prompt's last token."""
        self.prefill_hashes = self.block_hashes(self.prefill_ids)
        self.slot, self.edit_set, self.adapter_number = -1, 0, 0
        self.blocks: list[int] = []
        self.draft_pages: list[int] = []
        """Which of `blocks` the drafter uses: all but the reused ones that it did not fill."""
        self.drafted_blocks: int | None = None
        """Once the drafter has been idle: how many blocks it had surely filled by then."""
        self.num_cached_tokens = 0
        """Those that came from the prefix cache."""
        self.mark, self.source_row, self.shared_length, self.answer_key = Mark(), 0, 0, b""
        """For `Snapshots`. The prompt parted from a cached one at `shared_length`."""
        self.sliding_blocks: list[int] = []
        self.passed_pages = 0
        """It has given back so many of its first `sliding_blocks`."""
        self.num_computed_tokens = 0
        """Those of `prefill_ids` that are in the KV cache, or scheduled to be."""
        self.in_flight = 0
        """Launched rounds that may each add tokens."""
        self.extra_reach = 0
        """How many more they may add for being wide."""
        self.proposed = 0
        """How many drafts the drafter was last asked for."""
        self.context_logits: list[np.ndarray] = []
        owes_scores = self.request.returns.prompt_log_probs is not None and not self.tokens
        self.prompt_scores: list[PromptScores] | None = [] if owes_scores else None
        """By prefill chunk, until they are handed out."""

    def text(self) -> np.ndarray:
        ids = self.request.prompt.ids
        # NumPy's own joining would give up the GIL.
        return np.frombuffer(bytearray(ids.tobytes()) + array("i", self.tokens), np.int32) if self.tokens else ids

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.tokens)

    @property
    def rank(self) -> tuple[float, int, int]:
        """The lowest is served first and preempted last."""
        return self.priority, self.usage.arrival_ns, self.index

    @property
    def is_prefilling(self) -> bool:
        return self.num_computed_tokens < self.prefill_length

    @property
    def can_decode(self) -> bool:
        if self.num_computed_tokens < self.prefill_length or len(self.tokens) + self.in_flight >= self.max_tokens:
            return False
        return not (self.in_flight and self.request.client_drafts)

    @property
    def needs_context_logits(self) -> bool:
        returns = self.request.returns
        return (returns.context_logits or returns.prompt_log_probs is not None) and not self.tokens

    def pass_drafter_by(self) -> None:
        """For each round that leaves the drafter idle."""
        if self.fills_draft_cache and self.drafted_blocks is None:
            self.drafted_blocks = (self.length - 1) // PAGE

    def append(self, accepted: list[int]) -> tuple[list[int], FinishReason | None]:
        """Takes a round's tokens up to the first reason to stop, as if they had come one by one."""
        request, start, reason = self.request, len(self.tokens), None
        if not request.stop_ids and start + len(accepted) < self.max_tokens and self.end_ids.isdisjoint(accepted):
            self.tokens += accepted
        else:
            for token in accepted:
                if reason := self._append_one(token):
                    break
        return self.tokens[start:], reason or ("length" if request.client_drafts else None)

    def note_end(self, update: Update) -> None:
        """Completes the last update."""
        update.end_token = self.end_token
        if self.request.keeps_end_token and self.end_token is not None:
            update.token_ids = [*update.token_ids, self.end_token]

    def _append_one(self, token: int) -> FinishReason | None:
        request = self.request
        if request.max_tokens == 0:
            return "length"
        if token in self.end_ids:
            self.end_token = token
            return "stop"
        self.tokens.append(token)
        for word in request.stop_ids if len(self.tokens) >= request.min_tokens else ():
            if word[-1] == token and tuple(self.tokens[-len(word) :]) == word:
                return "stop"
        return "length" if len(self.tokens) == self.max_tokens else None
