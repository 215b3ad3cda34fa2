"""Turns ids into text as they arrive, and finds stop words in it."""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftline.prompts.text.stop_words import StopWords, Token
from draftline.prompts.text.tokenizer import ChatTokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_CHARACTER = 4


class Piece(NamedTuple):
    text: str
    token_count: int
    """How many of the pushed ids belong to the answer: all, unless a stop word ended among them."""
    stopped: bool


class Detokenizer:
    """The text of one answer.

    `context_ids` are the ids before the answer. They decide whether its first space is real.
    """

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        stop_words: Iterable[str] = (),
        context_ids: Sequence[int] = (),
        *,
        keeps_stop_word: bool = True,
        min_tokens: int = 0,
        skips_special_tokens: bool = True,
    ) -> None:
        table = tokenizer.token_bytes
        self._bytes_of = table.__getitem__ if skips_special_tokens else table.with_special
        self._special = table.special if skips_special_tokens else {}
        self._words = [word for word in stop_words if word]
        self._stops = StopWords(self._words, keeps_stop_word, min_tokens) if self._words else None
        context = self._last_bytes(context_ids)
        self._drop_space = table.drops_first_space and not context
        self._utf8 = _Utf8Decoder(errors="replace")
        self._utf8.decode(context)  # The context may end inside a character.

    @property
    def stop_word(self) -> str | None:
        """The one that ended the answer."""
        return self._stops.found if self._stops else None

    def push(self, ids: Sequence[int]) -> Piece:
        if not self._stops:
            return Piece(self._decode(b"".join(map(self._bytes_of, ids))), len(ids), False)
        tokens, count = self.push_tokens(ids)
        return Piece("".join([text for _, text in tokens]), count, self.stop_word is not None)

    def push_tokens(self, ids: Sequence[int]) -> tuple[list[Token], int]:
        """`push` for a parser: the text by token, and how many of the ids belong to the answer."""
        if not self._stops:
            return [(id_, self._decode(self._bytes_of(id_))) for id_ in ids], len(ids)
        tokens: list[Token] = []
        for count, id_ in enumerate(ids):
            if self._stops.found:
                return tokens, count
            hidden = self._as_stop_text(id_) if id_ in self._special else ""
            tokens += self._stops.push(id_, self._decode(self._bytes_of(id_)), hidden)
        return tokens, len(ids)

    def flush(self) -> str:
        """What was held back for a stop word, and what is left when the answer ends inside a character."""
        held = "".join([text for _, text in self.flush_tokens()])
        return "" if self.stop_word else held + self._utf8.decode(b"", final=True)

    def flush_tokens(self) -> list[Token]:
        """Takes the first part of `flush`, by token."""
        return self._stops.release() if self._stops else []

    def _as_stop_text(self, special_id: int) -> str:
        """A skipped token is matched only if a stop word spells it out; "<" must not stop at `<|tool|>`."""
        text = self._special[special_id].decode()
        return text if any(text in word for word in self._words) else ""

    def _decode(self, data: bytes) -> str:
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        return self._utf8.decode(data)

    def _last_bytes(self, ids: Sequence[int]) -> bytes:
        data = b""
        for token_id in reversed(ids):
            data = self._bytes_of(int(token_id)) + data
            if len(data) >= _LONGEST_CHARACTER:
                break
        return data
