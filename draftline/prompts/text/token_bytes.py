"""The bytes that each token adds to a text."""

import json
import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells visible Latin-1 bytes as themselves and the others as U+0100 onward."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}


_ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, bytes]):
    """Maps an id to its bytes in mid-text, filled on demand. Special and unknown ids give none.

    Working in bytes, rather than decoding windows of ids, is what makes streamed text independent of
    how the ids were grouped, even when they spell invalid UTF-8.
    """

    def __init__(self, backend: Tokenizer, size: int) -> None:
        self._backend = backend
        self._size = size
        self._decoder = backend.decoder
        steps = json.dumps(json.loads(self._decoder.__getstate__())) if self._decoder else ""
        self._byte_level = '"ByteLevel"' in steps
        self._byte_fallback = '"ByteFallback"' in steps
        self.special: dict[int, bytes] = {}
        for id_, token in backend.get_added_tokens_decoder().items():
            if token.special:
                self[id_], self.special[id_] = b"", token.content.encode()
            elif self._byte_level and backend.model.id_to_token(id_) is None:
                self[id_] = token.content.encode()  # An added word is plain text, not in the byte alphabet.
        self.drops_first_space = not self._byte_level and self._join(["▁a"]) == "a"
        """SentencePiece puts a space before a text, and takes it off again when decoding."""

    def with_special(self, token_id: int) -> bytes:
        return self[token_id] or self.special.get(token_id, b"")

    def __missing__(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id) if 0 <= token_id < self._size else None
        if token is None:
            return b""
        spelling = self[token_id] = self._spell(token)
        return spelling

    def _spell(self, token: str) -> bytes:
        if self._byte_level:
            in_alphabet = all(letter in _ALPHABET for letter in token)
            return bytes(_ALPHABET[letter] for letter in token) if in_alphabet else token.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return self._join(["a", token]).removeprefix("a").encode()

    def _join(self, tokens: list[str]) -> str:
        return self._decoder.decode(tokens) if self._decoder else " ".join(tokens)
