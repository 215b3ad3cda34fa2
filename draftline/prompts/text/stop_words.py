"""Finds stop words in an answer's text, a token at a time."""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection

Token = tuple[int, str]
"""An id, and the text that it adds."""


class StopWords:
    """Unless the word stays in the text, tokens are held back for as long as they may be its beginning."""

    def __init__(self, words: Collection[str], keeps_word: bool, min_tokens: int) -> None:
        self._words = sorted(words)
        self._keeps_word = keeps_word
        self._tokens_to_wait = min_tokens
        self._tail = ""
        """The longest end of the text that begins a word."""
        self._held: deque[tuple[int, str, int]] = deque()
        """Tokens, each with where its text ends."""
        self._length = 0
        self.found: str | None = None

    def push(self, token_id: int, text: str, hidden: str = "") -> list[Token]:
        """Returns the tokens that may be shown. `hidden` is matched in place of a skipped special token's text."""
        window, seen = self._tail + (hidden or text), len(self._tail)
        start = self._length - seen
        self._length = start + len(window)
        self._held.append((token_id, text, self._length))
        self._tokens_to_wait -= 1
        if self._tokens_to_wait <= 0 and (match := self._first_match(window, seen)):
            end, begin = match
            self.found = window[begin:end]
            return self._cut(start + (end if self._keeps_word else begin))
        while window and not self._begins_a_word(window):
            window = window[1:]
        self._tail, shown = window, []
        while self._held and (self._keeps_word or self._held[0][2] <= self._length - len(window)):
            shown.append(self._held.popleft()[:2])
        return shown

    def release(self) -> list[Token]:
        """For an answer that ended otherwise."""
        return [self._held.popleft()[:2] for _ in range(len(self._held))]

    def _first_match(self, window: str, seen: int) -> tuple[int, int] | None:
        """The end and the beginning of the word that ends first in the new text, and of those the longest."""
        places = ((word, window.find(word, max(seen - len(word) + 1, 0))) for word in self._words if word in window)
        return min(((begin + len(word), begin) for word, begin in places if begin >= 0), default=None)

    def _begins_a_word(self, text: str) -> bool:
        place = bisect_left(self._words, text)
        return place < len(self._words) and self._words[place].startswith(text)

    def _cut(self, length: int) -> list[Token]:
        held, self._held = self._held, deque()
        cut = [
            (id_, text[: max(len(text) - (end - length), 0)] if end > length else text, end) for id_, text, end in held
        ]
        return [(id_, text) for id_, text, end in cut if text or end <= length]
