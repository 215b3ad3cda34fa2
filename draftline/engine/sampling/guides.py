"""Guided decoding, through llguidance."""

from functools import cached_property
from typing import Any

import numpy as np

from draftline.engine.request import Guide
from draftline.errors import InvalidRequest
from draftline.prompts.text.tokenizer import ChatTokenizer

_FORMATS = {"json": "json_schema", "json_schema": "json_schema", "regex": "regex", "ebnf_grammar": "ebnf"}


class GuideState:
    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._matcher, self._words = matcher, -(-vocab_size // 32)
        self._drafts: list[int] = []

    def advance(self, tokens: list[int], drafts: list[int], has_ended: bool = False) -> None:
        """Takes a round's tokens, and the drafts that the next will verify."""
        self._drafts = drafts
        if not self._matcher.consume_tokens(tokens) or (has_ended and not self._matcher.is_accepting()):
            reason = (self._matcher.get_error() or "the answer ended before it was complete").splitlines()[0]
            raise InvalidRequest(f"guided_decoding_guide cannot be followed any further: {reason}")

    def allowed(self, ancestors: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """A bit mask of the tokens that may follow each node. Rows past a forbidden draft are never used."""
        masks = np.zeros((len(ancestors), self._words), dtype=np.int32)
        matchers = {0: self._matcher}
        for node, path in enumerate(ancestors):
            if node:
                parent, token = path[depths[node] - 1], self._drafts[node - 1]
                if parent not in matchers or token < 0 or not masks[parent, token // 32] >> (token % 32) & 1:
                    continue
                matchers[node] = matchers[parent].deep_copy()
                matchers[node].consume_token(token)
            masks[node] = np.frombuffer(matchers[node].compute_bitmask(), dtype=np.int32)[: self._words]
        return masks


class GuideCompiler:
    def __init__(self, tokenizer: ChatTokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def compile(self, guide: Guide) -> GuideState:
        import llguidance  # Only a guided request pays for loading it.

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
        return GuideState(matcher, self._vocab_size)

    @cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        tokenizer = self._tokenizer
        size = max(self._vocab_size, tokenizer.size)
        return llguidance.LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=list(tokenizer.end_ids))
