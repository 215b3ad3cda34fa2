"""Refuses a text that is far too long, without tokenizing all of it."""

from collections.abc import Callable, Sized

from draftline.errors import InvalidRequest

_USUAL_BYTES_PER_TOKEN = 6
"""Above that of prose and code, so that a text that fits is seldom tokenized twice."""
_PIECE = 2**16
_TOKENS_THAT_A_CUT_ADDS = 128
"""At most. A cut through a long token leaves its letters."""


def refuse_if_far_too_long(text: str, name: str, context: int, encode: Callable[[str], Sized]) -> None:
    """A text that passes may still be a little too long. Only tokenizing it whole gives its exact length."""
    if len(text.encode(errors="replace")) <= max(context * _USUAL_BYTES_PER_TOKEN, _PIECE):
        return
    fewest = 0
    for start in range(0, len(text), _PIECE):
        fewest += len(encode(text[start : start + _PIECE])) - _TOKENS_THAT_A_CUT_ADDS
        if fewest > context:
            raise InvalidRequest(f"{name} has at least {fewest} tokens, but the context holds {context}")
