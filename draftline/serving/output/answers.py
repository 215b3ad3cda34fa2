"""Gathers the engine's updates into the parts of an answer."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from draftline.chat.events import Event, Reasoning, Text
from draftline.chat.parser import OutputParser
from draftline.engine.output import FinishReason, PromptScores, Update, Usage
from draftline.engine.request import Request, Returns
from draftline.prompts.text.detokenizer import Detokenizer
from draftline.prompts.text.tokenizer import ChatTokenizer
from draftline.serving.output.feeds import Call, News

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
    keeps_stop_word: bool
    skips_special_tokens: bool
    is_parsed: bool
    """Whether reasoning and tool calls are taken out of the text."""
    token_bytes: bool
    num_input_tokens: bool
    num_output_tokens: bool
    perf_metrics: bool


@dataclass(slots=True)
class Part:
    """What one sequence adds to one response. The lists after `ids` have an entry for each, or none."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    echoed_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    top_log_probs: list[dict[int, float]] = field(default_factory=list)
    generation_logits: list[np.ndarray] = field(default_factory=list)
    context_logits: np.ndarray | None = None
    prompt_scores: PromptScores | None = None


class SequenceAnswer:
    """One sequence of one entry. Used by the output processor's thread alone."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        request: Request,
        delivery: Delivery,
        parser: OutputParser | None,
        entry_index: int,
        index: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.request = request
        self.delivery = delivery
        self.entry_index = entry_index
        self.index = index
        self.parser = parser
        self.finish_reason: FinishReason | Literal["tool_calls"] | None = None
        self.stop_reason: str | int | None = None
        self.usage = Usage()
        self.token_count = 0
        self.cum_log_prob = 0.0
        self.on_part: Callable[[Part, bool], None] | None = None
        """Sees each part that is sent, and whether it is the last."""
        self._is_scored = request.returns != _NO_RETURNS
        self._part = Part()
        self._sent_text = ""
        self._previewed_characters = self._previewed_tokens = self._previewed_reasoning = self._previewed_calls = 0
        context = [] if delivery.is_chat else request.prompt.ids[-_CONTEXT_IDS:].tolist()
        skips = delivery.skips_special_tokens
        self._text = Detokenizer(
            tokenizer,
            delivery.stop_words,
            context,
            keeps_stop_word=delivery.keeps_stop_word,
            min_tokens=request.min_tokens,
            skips_special_tokens=skips,
        )
        if delivery.echo:
            self._part.echoed_ids = request.prompt.ids.tolist()
            self._part.text = Detokenizer(tokenizer, skips_special_tokens=skips).push(self._part.echoed_ids).text

    @property
    def has_new_tokens(self) -> bool:
        return bool(self._part.ids)

    @property
    def is_plain_stream(self) -> bool:
        """Whether its chunks hold only what a preview can: new text, reasoning, calls and ids."""
        delivery = self.delivery
        has_extras = self._is_scored or delivery.echo or delivery.accumulate_tokens or delivery.token_bytes
        return delivery.stream and not has_extras and self.request.num_sequences == self.request.beam_width == 1

    def absorb(self, updates: list[Update]) -> bool:
        """Returns whether a stop word ended the sequence before the engine did."""
        ids = [id_ for update in updates for id_ in update.token_ids]
        part, last = self._part, updates[-1]
        has_end_token = last.end_token is not None and self.request.keeps_end_token
        count = self._read(ids[:-1] if has_end_token else ids)
        stop_word = self._text.stop_word
        count += has_end_token and not stop_word
        part.ids += ids[:count]
        self.token_count += count
        self.usage = last.usage
        if self._is_scored:
            self._absorb_details(updates, count)
        if stop_word:
            self.stop_reason = stop_word
            self._finish("stop", is_cut=True)
        elif last.finish_reason:
            self.stop_reason = last.end_token if last.end_token in self.request.stop_token_ids else None
            self._finish(last.finish_reason, is_cut=last.end_token not in self.tokenizer.end_ids)
        return bool(stop_word) and not last.finish_reason

    def preview(self) -> News:
        """What has come since the last preview. `take` still gives it all."""
        part, characters, start = self._part, self._previewed_characters, self._previewed_tokens
        self._previewed_characters, self._previewed_tokens = len(part.text), len(part.ids)
        if not self.parser:
            return start, part.text[characters:], part.ids[start:]
        reasoning, calls = part.reasoning[self._previewed_reasoning :], part.calls[self._previewed_calls :]
        self._previewed_reasoning, self._previewed_calls = len(part.reasoning), len(part.calls)
        return start, part.text[characters:], part.ids[start:], reasoning, calls

    def take(self) -> Part:
        part, self._part = self._part, Part()
        if self.on_part:
            self.on_part(part, self.finish_reason is not None)
        if self.delivery.accumulate_tokens:
            part.text = self._sent_text = self._sent_text + part.text
        return part

    def _read(self, ids: list[int]) -> int:
        """Returns how many of the ids belong to the answer."""
        if self.parser:
            tokens, count = self._text.push_tokens(ids)
            self._add(self.parser.feed(tokens))
        else:
            text, count, _ = self._text.push(ids)
            self._part.text += text
        return count

    def _finish(self, reason: FinishReason, is_cut: bool) -> None:
        """An answer is cut unless the model itself ended its turn."""
        self.finish_reason = reason
        if not self.parser:
            self._part.text += self._text.flush()
            return
        self._add(self.parser.feed(self._text.flush_tokens()))
        self._add(self.parser.finish(self._text.flush(), is_cut=is_cut))
        if self.parser.call_count and reason == "stop":
            self.finish_reason = "tool_calls"

    def _add(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Text):
                self._part.text += event.text
            elif isinstance(event, Reasoning):
                self._part.reasoning += event.text
            else:
                self._part.calls.append((f"call_{secrets.token_hex(12)}", event.name, event.arguments))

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
        if updates[0].prompt_scores is not None:
            part.prompt_scores = updates[0].prompt_scores
