"""Guided decoding, through llguidance."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Container
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import llguidance

from draftline.engine.request import Guide
from draftline.engine.sampling.grammars import MatcherMaker
from draftline.errors import InvalidRequest
from draftline.prompts.text.tokenizer import ChatTokenizer

_SLICES = [r"[\x20\n\r\t]+", *(rf'[^<"\\\x00-\x1F\x7F]{count}' for count in ("{1,10}", "{1,14}", "{1,30}", "+"))]
"""Groups of tokens that can be allowed all at once. Beside llguidance's usual ones, those of up to 14 characters
make masks several times quicker where a string nears its `maxLength`. None has "<", which may begin the tag that
ends an argument."""
_KEPT_GUIDES = 16
_TOKENS_PER_COMPILATION = 8192
"""A lexer keeps every state that it meets, up to a limit that earlier answers must not use up."""


class GuideState:
    def __init__(self, matcher: Any, on_end: Callable[[int], None]) -> None:
        self.matcher, self._on_end, self._length = matcher, on_end, 0
        self.number = self.device_length = 0
        """What the masks are stamped with. The number is new for each stay in a slot."""
        self.failure = ""
        """Why a mask could not be computed."""
        self._mask: bytes | None = matcher.compute_bitmask()  # The first is the slowest, so not on the loop's thread.

    def next_mask(self) -> bytes:
        """A bit for each token that may come next."""
        return self._mask or self.matcher.compute_bitmask()

    def take_forced(self, most: int, stoppers: Container[int]) -> list[int]:
        """Passes the next tokens that leave the model no choice, such as a call's name, short of any stopper."""
        forced = list(takewhile(lambda token: token not in stoppers, self.matcher.compute_ff_tokens()[:most]))
        if forced:
            self.advance(forced, has_ended=False)
            self._mask = self.matcher.compute_bitmask()
        return forced

    def advance(self, tokens: list[int], has_ended: bool) -> None:
        self._mask, self._length, matcher = None, self._length + len(tokens), self.matcher
        if self.failure or not matcher.consume_tokens(tokens) or (has_ended and not matcher.is_accepting()):
            reason = (self.failure or matcher.get_error() or "the answer ended before it was complete").splitlines()[0]
            raise InvalidRequest(f"guided_decoding_guide cannot be followed any further: {reason}")
        if has_ended:
            self._on_end(self._length)


class GuideCompiler:
    """Thread-safe. Copies of a matcher share a lexer, which is built as it is used and then halves the time for a
    mask. So a guide that brought an answer to its end is kept for the next request, and serves one at a time."""

    def __init__(self, tokenizer: ChatTokenizer, vocab_size: int) -> None:
        self._tokenizer, self.vocab_size = tokenizer, max(vocab_size, tokenizer.size)
        self._idle: OrderedDict[tuple[Guide, str], tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, guide: Guide, cache_salt: str = "") -> GuideState:
        with self._lock:
            kept = self._idle.pop((guide, cache_salt), None)
        matcher, served = kept or (self._new_matcher(guide, cache_salt), 0)
        return GuideState(matcher.deep_copy(), partial(self._keep, (guide, cache_salt), matcher, served))

    def warm_up(self) -> None:
        """Indexing the vocabulary takes up to seconds. If llguidance refuses it, guided requests are told why."""
        with suppress(InvalidRequest):
            self.compile(Guide("json"))

    def _keep(self, key: tuple[Guide, str], matcher: Any, served: int, tokens: int) -> None:
        with self._lock:
            if served + tokens < _TOKENS_PER_COMPILATION:
                self._idle[key] = matcher, served + tokens
            if len(self._idle) > _KEPT_GUIDES:
                self._idle.popitem(last=False)

    def _new_matcher(self, guide: Guide, cache_salt: str) -> Any:
        return self._maker.make(guide, cache_salt)

    @cached_property
    def _maker(self) -> MatcherMaker:
        """A chat's markers count as special, so that free text cannot hold them."""
        saved, ends = json.loads(self._tokenizer.backend.to_str()), list(self._tokenizer.end_ids)
        for token in saved["added_tokens"]:
            token["special"] |= token["content"] in self._tokenizer.chat.markers.ids
        try:
            vocabulary = llguidance.LLTokenizer(
                json.dumps(saved), n_vocab=self.vocab_size, eos_token=ends, slices=_SLICES
            )
        except ValueError as error:
            raise InvalidRequest(f"guides cannot be used with this model's tokenizer: {error}") from error
        return MatcherMaker(vocabulary)
