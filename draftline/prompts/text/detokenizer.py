"""Turns ids into text as they arrive, and finds stop words in it."""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftline.prompts.text.tokenizer import ChatTokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_CHARACTER = 4


class Piece(NamedTuple):
    text: str
    token_count: int
    """How many of the pushed ids belong to the answer: all, unless a stop word ended among them."""
    stopped: bool


class Detokenizer:
    """The text of one answer. A stop word stays in the text and ends it, so nothing is held back for it.

    `context_ids` are the ids before the answer. They decide whether its first space is real.
    """

    def __init__(
        self, tokenizer: ChatTokenizer, stop_words: Iterable[str] = (), context_ids: Sequence[int] = ()
    ) -> None:
        self._bytes_of = tokenizer.token_bytes
        self._stop_words = [word for word in stop_words if word]
        self._tail_length = max(map(len, self._stop_words), default=0)
        self._tail = ""
        self._stopped = False
        context = self._last_bytes(context_ids)
        self._drop_space = self._bytes_of.drops_first_space and not context
        self._utf8 = _Utf8Decoder(errors="replace")
        self._utf8.decode(context)  # The context may end inside a character.

    def push(self, ids: Sequence[int]) -> Piece:
        if self._stopped:
            return Piece("", 0, True)
        if not self._stop_words:
            return Piece(self._decode(b"".join([self._bytes_of[id_] for id_ in ids])), len(ids), False)
        text = ""
        for count, token_id in enumerate(ids, start=1):
            text += self._up_to_stop_word(self._decode(self._bytes_of[token_id]))
            if self._stopped:
                return Piece(text, count, True)
        return Piece(text, len(ids), False)

    def flush(self) -> str:
        """What is left when the answer ends inside a character."""
        return "" if self._stopped else self._utf8.decode(b"", final=True)

    def _decode(self, data: bytes) -> str:
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        return self._utf8.decode(data)

    def _up_to_stop_word(self, text: str) -> str:
        window = self._tail + text
        ends = [window.index(word) + len(word) for word in self._stop_words if word in window]
        if ends:
            self._stopped = True
            return window[len(self._tail) : min(ends)]
        self._tail = window[-self._tail_length :]
        return text

    def _last_bytes(self, ids: Sequence[int]) -> bytes:
        data = b""
        for token_id in reversed(ids):
            data = self._bytes_of[int(token_id)] + data
            if len(data) >= _LONGEST_CHARACTER:
                break
        return data
