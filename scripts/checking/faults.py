"""Holds an answer against the control's."""

from draftline.bench.passes import Outcome
from draftline_client import Answer

_SHOWN_IDS = 8


def find_fault(expected: Outcome, got: Outcome, compares: bool) -> str | None:
    if not isinstance(expected, Answer):
        return f"Received an error from server, for the control: {expected}"
    if not isinstance(got, Answer):
        return f"Received an error from server: {got}"
    if not compares:
        return None if got.text else "The answer is empty"
    wanted, ids = expected.token_ids, got.token_ids
    if ids == wanted:
        return None
    pairs = enumerate(zip(wanted, ids, strict=False))
    position = next((index for index, (left, right) in pairs if left != right), min(len(wanted), len(ids)))
    shown = slice(position, position + _SHOWN_IDS)
    return (
        f"Outputs don't match, first at token {position}: {wanted[shown]} became {ids[shown]}\n"
        f"  control: {expected.text!r}\n  got:     {got.text!r}"
    )
