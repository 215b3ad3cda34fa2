"""Gathers the engine's updates into the parts of an answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from draftline.engine.output import FinishReason, Update, Usage
from draftline.engine.request import Request, Returns
from draftline.prompts.text.detokenizer import Detokenizer
from draftline.prompts.text.tokenizer import ChatTokenizer

# Enough of the prompt's end to tell whether it stops inside a character.
_CONTEXT_IDS = 16
_NO_RETURNS = Returns()


@dataclass(frozen=True)
class Delivery:
    """How one entry's answer is to be sent."""

    stream: bool
    single_response: bool
    is_chat: bool
    echo: bool
    accumulate_tokens: bool
    stop_words: Sequence[str]
    token_bytes: bool
    num_input_tokens: bool
    num_output_tokens: bool
    perf_metrics: bool


@dataclass(slots=True)
class Part:
    """What one sequence adds to one response. The lists have an entry for each new token, or none."""

    text: str = ""
    echoed_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    top_log_probs: list[dict[int, float]] = field(default_factory=list)
    generation_logits: list[np.ndarray] = field(default_factory=list)
    context_logits: np.ndarray | None = None


class SequenceAnswer:
    """One sequence of one entry. Used by the output processor's thread alone."""

    def __init__(
        self, tokenizer: ChatTokenizer, request: Request, delivery: Delivery, entry_index: int, index: int
    ) -> None:
        self.tokenizer = tokenizer
        self.request = request
        self.delivery = delivery
        self.entry_index = entry_index
        self.index = index
        self.finish_reason: FinishReason | None = None
        self.usage = Usage()
        self.token_count = 0
        self.cum_log_prob = 0.0
        self._is_scored = request.returns != _NO_RETURNS
        self._part = Part()
        self._sent_text = ""
        self._previewed_characters = self._previewed_tokens = 0
        context = [] if delivery.is_chat else request.prompt.ids[-_CONTEXT_IDS:].tolist()
        self._text = Detokenizer(tokenizer, delivery.stop_words, context)
        if delivery.echo:
            self._part.echoed_ids = request.prompt.ids.tolist()
            self._part.text = Detokenizer(tokenizer).push(self._part.echoed_ids).text

    @property
    def has_new_tokens(self) -> bool:
        return bool(self._part.ids)

    @property
    def is_plain_stream(self) -> bool:
        """Whether its chunks hold new text and ids, and nothing else."""
        delivery = self.delivery
        has_extras = self._is_scored or delivery.echo or delivery.accumulate_tokens or delivery.token_bytes
        return delivery.stream and not has_extras and self.request.num_sequences == self.request.beam_width == 1

    def absorb(self, updates: list[Update]) -> bool:
        """Returns whether a stop word ended the sequence before the engine did."""
        ids = [id_ for update in updates for id_ in update.token_ids]
        text, count, stopped = self._text.push(ids)
        part, last = self._part, updates[-1]
        part.text += text
        part.ids += ids[:count]
        self.token_count += count
        self.usage = last.usage
        if self._is_scored:
            self._absorb_details(updates, count)
        self.finish_reason = "stop" if stopped else last.finish_reason
        if self.finish_reason:
            part.text += self._text.flush()
        return stopped and not last.finish_reason

    def preview(self) -> tuple[int, str, list[int]]:
        """The count of tokens previewed before, then the text and ids since. `take` still gives them all."""
        part, characters, start = self._part, self._previewed_characters, self._previewed_tokens
        self._previewed_characters, self._previewed_tokens = len(part.text), len(part.ids)
        return start, part.text[characters:], part.ids[start:]

    def take(self) -> Part:
        part, self._part = self._part, Part()
        if self.delivery.accumulate_tokens:
            part.text = self._sent_text = self._sent_text + part.text
        return part

    def _absorb_details(self, updates: list[Update], count: int) -> None:
        part, returns = self._part, self.request.returns
        if returns.log_probs:
            log_probs = [value for update in updates for value in update.log_probs or ()][:count]
            part.log_probs += log_probs
            self.cum_log_prob += sum(log_probs)
        if returns.top_log_probs:
            part.top_log_probs += [top for update in updates for top in update.top_log_probs or ()][:count]
        if returns.generation_logits:
            blocks = [update.generation_logits for update in updates if update.generation_logits is not None]
            part.generation_logits += [row for block in blocks for row in block][:count]
        if returns.context_logits and updates[0].context_logits is not None:
            part.context_logits = updates[0].context_logits
