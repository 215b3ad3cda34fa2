"""Bounds the JSON values of a body without parsing it.

The parser keeps the GIL from first byte to last, and an empty list costs it as much as a kilobyte of base64.
"""

import re
from http import HTTPStatus

from draftline.config.limits import Limits
from draftline.gateway.errors import ApiError

_SHARES = 3
"""Of `limits.max_json_values`: for the messages, for the tools, and for all else."""
_KEYS_OF_IDS = (b'"prompt"', b'"tokens"')
_IDS_FOLLOW = b"\0"
_ID_RUNS = re.compile(_IDS_FOLLOW + b'[^"]*')
_HELD_BACK = max(map(len, _KEYS_OF_IDS))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DIGITS_WORTH_A_VALUE = b"0" * 32


class BodyBudget:
    """Takes a body in parts, and counts the commas and opening brackets outside its strings.

    Token ids are cheap and come by the million, so they have a limit of their own.
    """

    def __init__(self, limits: Limits) -> None:
        self.values = self.ids = 0
        self._limits = limits
        self._tail = b""
        self._is_in_string = self._is_in_ids = False

    def spend(self, part: bytes | bytearray) -> None:
        skeleton = _IDS_FOLLOW * self._is_in_ids + self._without_strings(part)
        self._is_in_ids = skeleton.rfind(_IDS_FOLLOW) > skeleton.rfind(b'"')
        ids = b"".join(_ID_RUNS.findall(skeleton)).count(b",")
        self.ids += ids
        self.values += skeleton.count(b",") - ids + skeleton.count(b"[") + skeleton.count(b"{")
        self.values += skeleton.translate(_DIGITS_AS_ZEROS).count(_DIGITS_WORTH_A_VALUE)

    def refusal(self) -> ApiError | None:
        if self.values > (most := _SHARES * self._limits.max_json_values):
            problem = f"the body has more than {most} JSON values, which is {_SHARES} times limits.max_json_values"
        elif self.ids > (most := self._limits.max_token_ids):
            problem = f"the body has more token ids than limits.max_token_ids ({most})"
        else:
            return None
        return ApiError(problem, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    def _without_strings(self, part: bytes | bytearray) -> bytes:
        """Each string leaves one quote. The last bytes wait for the next part, which may end an escape or a key."""
        text = self._tail + part
        if b"\\" in text:
            text = text.replace(b"\\\\", b"_").replace(b'\\"', b"_")
        if self._is_in_string and b'"' not in text:  # Most parts of a picture.
            self._tail = text[-_HELD_BACK:]
            return b""
        for key in _KEYS_OF_IDS:
            text = text.replace(key, b'""' + _IDS_FOLLOW)
        pieces, self._tail = text[:-_HELD_BACK].split(b'"'), text[-_HELD_BACK:]
        outside = pieces[self._is_in_string :: 2]
        self._is_in_string ^= len(pieces) % 2 == 0
        return b'"'.join(outside) + b'"' * self._is_in_string
