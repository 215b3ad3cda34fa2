"""Tells a marker that is a token from text that only spells it."""

import re
from collections.abc import Iterable, Mapping

_FIRST_SYMBOL = 0xD800
SYMBOL = re.compile("([\ud800-\udbff])")


class Markers:
    """Gives each marker token a symbol: a lone surrogate, which no decoded text holds.

    An answer is then one string, in which a marker is found alike whether it is a token, text or both.
    """

    def __init__(self, added_tokens: Mapping[str, int], literals: Iterable[str]) -> None:
        text = "\0".join(literals)
        self.ids = {token: id_ for token, id_ in added_tokens.items() if is_marker(token) and token in text}
        self._symbols = {token: chr(_FIRST_SYMBOL + n) for n, token in enumerate(self.ids)}
        self.symbol_by_id = {self.ids[token]: symbol for token, symbol in self._symbols.items()}
        self.id_by_symbol = {symbol: id_ for id_, symbol in self.symbol_by_id.items()}
        self._spellings = {ord(symbol): token for token, symbol in self._symbols.items()}
        self._tokens = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)")

    def mark(self, literal: str) -> str:
        """A format's literal as it stands in an answer."""
        return self._tokens.sub(lambda match: self._symbols[match[0]], literal)

    def spell(self, marked: str) -> str:
        return marked.translate(self._spellings)

    def has_token(self, literal: str) -> bool:
        return bool(self._tokens.search(literal))


def is_marker(token: str) -> bool:
    """Vocabularies also add plain words and runs of whitespace."""
    return len(token) > 2 and token[0] + token[-1] in ("<>", "[]", "\uff5c\uff5c")
