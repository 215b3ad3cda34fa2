"""Log-probabilities in the shapes of OpenAI and vLLM."""

import codecs
from collections.abc import Iterable, Sequence

from draftline.gateway.protocols.base import Json
from draftline_client import Chunk, TokenScore

_LOWEST_LOG_PROB = -9999.0  # JSON has no infinity.


def generated_scores(chunk: Chunk) -> list[TokenScore]:
    columns = chunk.token_ids, chunk.token_bytes or (), chunk.log_probs or ()
    scores = [TokenScore(*token) for token in zip(*columns, strict=True)]
    for score, top, spellings in zip(scores, chunk.top_log_probs or (), chunk.top_token_bytes or (), strict=False):
        score.top = [TokenScore(id_, data, top[id_]) for id_, data in zip(top, spellings, strict=False)]
    return scores


def chat_log_probs(scores: Iterable[TokenScore]) -> Json:
    def described(token: TokenScore) -> Json:
        return {"token": _spelling(token), "logprob": _finite(token), "bytes": list(token.data)}

    return {"content": [described(token) | {"top_logprobs": list(map(described, token.top))} for token in scores]}


def completion_log_probs(scores: Sequence[TokenScore], offsets: list[int]) -> Json:
    return {
        "tokens": list(map(_spelling, scores)),
        "token_logprobs": list(map(_finite, scores)),
        "top_logprobs": [None if token.log_prob is None else _by_spelling(token) for token in scores],
        "text_offset": offsets,
    }


def prompt_log_probs(scores: Iterable[TokenScore], alternatives: int) -> list[Json | None]:
    def entries(token: TokenScore) -> Json:
        return {
            str(each.id): {"logprob": _finite(each), "rank": each.rank, "decoded_token": _spelling(each)}
            for each in (token, *token.top[:alternatives])
        }

    return [None if token.log_prob is None else entries(token) for token in scores]


class TextOffsets:
    """Where tokens begin in a text that comes in pieces. The pieces of one character share its offset."""

    def __init__(self, start: int = 0) -> None:
        self._offset = start
        self._rest = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def find(self, tokens: Iterable[TokenScore], more_text: str) -> list[int]:
        text, at, offsets = self._rest + more_text, 0, []
        for token in tokens:
            unfinished, _ = state = self._decoder.getstate()
            piece = self._decoder.decode(token.data)
            if not text.startswith(piece, at):  # SentencePiece takes the space off a text's start.
                piece = piece.removeprefix(" ")
            if not text.startswith(piece, at):  # A special token or a stop word, which the text leaves out.
                self._decoder.setstate(state)
                piece = ""
            follows_broken_character = bool(unfinished and piece) and not 0x80 <= token.data[0] < 0xC0
            offsets.append(self._offset + at + follows_broken_character)
            at += len(piece)
        self._offset, self._rest = self._offset + at, text[at:]
        return offsets


def _spelling(token: TokenScore) -> str:
    """Pieces of characters would all read as U+FFFD, so they are spelt as OpenAI spells them."""
    try:
        return token.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.data)


def _by_spelling(token: TokenScore) -> Json:
    """The token and its alternatives. A vocabulary may spell two ids alike."""
    entries: Json = {}
    for each in {each.id: each for each in (token, *token.top)}.values():
        spelling = _spelling(each)
        entries[f"token_id:{each.id}" if spelling in entries else spelling] = _finite(each)
    return dict(sorted(entries.items(), key=lambda entry: -entry[1]))


def _finite(token: TokenScore) -> float | None:
    return None if token.log_prob is None else max(token.log_prob, _LOWEST_LOG_PROB)
