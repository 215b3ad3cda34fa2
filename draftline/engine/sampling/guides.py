"""Guided decoding, through llguidance."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import llguidance
import numpy as np

from draftline.engine.request import Guide
from draftline.errors import InvalidRequest
from draftline.prompts.text.tokenizer import ChatTokenizer

_FORMATS = {"json": "json_schema", "json_schema": "json_schema", "regex": "regex", "ebnf_grammar": "ebnf"}


def mask_of(matcher: Any) -> np.ndarray:
    """A bit for each token that may come next."""
    return np.frombuffer(matcher.compute_bitmask(), dtype=np.int32)


class GuideState:
    """Checks the answer as the loop sees it. The masks come from a copy of `matcher` that runs ahead."""

    def __init__(self, matcher: Any) -> None:
        self.matcher = matcher
        self.failure = ""
        """Why that copy could not go on."""
        self._mask: np.ndarray | None = mask_of(matcher)  # The first is the slowest, so not on the loop's thread.

    def next_mask(self) -> np.ndarray:
        return mask_of(self.matcher) if self._mask is None else self._mask

    def advance(self, tokens: list[int], has_ended: bool) -> None:
        self._mask, matcher = None, self.matcher
        if self.failure or not matcher.consume_tokens(tokens) or (has_ended and not matcher.is_accepting()):
            reason = (self.failure or matcher.get_error() or "the answer ended before it was complete").splitlines()[0]
            raise InvalidRequest(f"guided_decoding_guide cannot be followed any further: {reason}")


class GuideCompiler:
    def __init__(self, tokenizer: ChatTokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def compile(self, guide: Guide) -> GuideState:
        if guide.kind not in _FORMATS:
            raise InvalidRequest(f"guided_decoding_guide_type must be one of {', '.join(_FORMATS)}, got {guide.kind!r}")
        text = '{"type": "object"}' if guide.kind == "json" else guide.text
        try:
            grammar = llguidance.grammar_from(_FORMATS[guide.kind], text)  # type: ignore[arg-type]
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InvalidRequest(f"guided_decoding_guide is not a valid {guide.kind}: {' '.join(problem.split())}")
        return GuideState(matcher)

    def warm_up(self) -> None:
        """Indexing the vocabulary takes up to seconds. If llguidance refuses it, guided requests are told why."""
        with suppress(InvalidRequest):
            self.compile(Guide("json"))

    @cached_property
    def _vocabulary(self) -> Any:
        tokenizer = self._tokenizer
        size = max(self._vocab_size, tokenizer.size)
        return llguidance.LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=list(tokenizer.end_ids))
