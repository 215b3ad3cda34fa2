"""Where an answer is repeating its prompt, itself or its `prediction`. Plain Python, which keeps the GIL."""

from array import array

from draftline.engine.request import Request
from draftline.rounds.batch_config import PASSAGE_BEHIND, PASSAGE_TOKENS

_WORD = 4
"""Texts are the bytes of int32 ids, for Python's quick substring search. Places in them count tokens."""
_FRESH_MATCH, _RESUMED_MATCH, _LONGEST_SOUGHT = 8, 4, 64
"""In tokens: what a match needs at first, and after an edit."""
_CREDIT_TO_RESUME, _MOST_CREDIT = 8, 64
_PREDICTIONS_CREDIT = 16
_LONGEST_DELETION = 512
_NO_TOKEN = array("i", [-1]).tobytes()


class SuffixMatch:
    def __init__(self, request: Request) -> None:
        self._text, self._prediction = (
            bytearray(request.prompt.ids.tobytes()),
            bytearray(array("i", request.prediction)),
        )
        self._answered = 0
        self._source, self._place = self._prediction, 0
        """Where the next token is expected."""
        self._length = 0
        """How many of the latest tokens match."""
        self._credit: float = _PREDICTIONS_CREDIT if request.prediction else 0
        """What earlier matches count for. It halves at each edit, and tokens that match nothing use it up."""
        self.offered = 0
        """How many drafts the latest round was to take from it."""

    @property
    def text_length(self) -> int:
        return len(self._text) // _WORD

    @property
    def holds(self) -> bool:
        return self._length >= self._least

    @property
    def is_alive(self) -> bool:
        """Whether it holds, or may soon again."""
        return self.holds or self._credit > 0

    @property
    def is_trusted(self) -> bool:
        """Whether it holds, or is likely to resume before the host sees it."""
        return self.holds or self._credit >= _CREDIT_TO_RESUME

    def promise(self, drafts: int, unseen: float, otherwise: float) -> float:
        """The tokens of a round with so many drafts, which begins after `unseen` tokens, and gives `otherwise` without
        the match. A match of n tokens is taken to last k more with the chance (n / (n + k))^2."""
        if self._source is self._prediction:
            drafts = max(min(drafts, len(self._source) // _WORD - self._place), 0)
        known = self._length + self._credit
        trust = known + unseen
        return otherwise + (known / trust) ** 2 * max(1 + trust * drafts / (trust + drafts) - otherwise, 0)

    def follow(self, answer: list[int]) -> None:
        """Takes the answer's new tokens. After an edit it looks for their place nearby."""
        if not (new := self._take(answer)):
            return
        matching = len(new) // _WORD
        while not self._source.startswith(new[: matching * _WORD], self._place * _WORD):
            matching -= 1
        self._place, self._length = self._place + matching, self._length + matching
        if missed := len(new) // _WORD - matching:
            credit = min((self._credit + self._length) / 2, _MOST_CREDIT) if self.holds else self._credit - missed
            self._credit, self._length = max(credit, 0), 0
        if not self.holds:
            self._seek([self._source], self._place - PASSAGE_BEHIND, self._place + _LONGEST_DELETION)

    def search(self, answer: list[int]) -> None:
        """Looks everywhere, for one that does not hold. Its time grows with the text."""
        self._take(answer)
        self._seek([self._prediction, self._text])

    def passage(self) -> array:
        """A row of the batch state's `passages`, for as many drafts as are `offered`."""
        source, start = self._source, (self._place - PASSAGE_BEHIND) * _WORD
        tokens = _NO_TOKEN * (-start // _WORD) + source[max(start, 0) : start + PASSAGE_TOKENS * _WORD]
        # A match near the text's own end repeats itself.
        filler = source[self._place * _WORD :] if source is self._text else _NO_TOKEN
        if lacking := PASSAGE_TOKENS * _WORD - len(tokens):
            tokens += (filler * (lacking // len(filler) + 1))[:lacking]
        return array("i", [self._least, self.text_length, self.offered]) + array("i", tokens)

    @property
    def _least(self) -> int:
        return _RESUMED_MATCH if self._credit >= _CREDIT_TO_RESUME else _FRESH_MATCH

    def _take(self, answer: list[int]) -> bytes:
        new, self._answered = array("i", answer[self._answered :]).tobytes(), len(answer)
        self._text += new
        return new

    def _seek(self, sources: list[bytearray], first: int = 0, last: int | None = None) -> None:
        """Moves to the longest occurrence of the text's ending that a token follows. In a range it takes the first,
        and otherwise the first of a prediction or the latest of the text."""
        length = self._least
        while length <= min(_LONGEST_SOUGHT, self.text_length):
            ending = self._text[-length * _WORD :]
            for source in sources:
                find = source.rfind if last is None and source is self._text else source.find
                end = len(source) - _WORD if last is None else min(len(source) - _WORD, last * _WORD)
                if (found := find(ending, max(first, 0) * _WORD, max(end, 0))) % _WORD == 0:  # Neither -1 nor askew.
                    self._source, self._place, self._length = source, found // _WORD + length, length
                    break
            else:
                return
            length *= 2
