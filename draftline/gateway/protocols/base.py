"""The one request that every protocol's body becomes, and what writes its chunks."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftline.gateway.errors import ApiError
from draftline_client import Answer, Chunk

Json = dict[str, Any]
Keywords = dict[str, Any]
"""For the client's `generate`, `stream` and `tokenize`."""

# Escaped, since some clients take U+2028 and its like for the end of a line.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reply(ABC):
    """Either `whole`, or server-sent `events` for each chunk and then `end` or `failure`."""

    @abstractmethod
    def whole(self, answers: Sequence[Answer]) -> Json:
        """Takes one answer for each prompt."""

    @abstractmethod
    def events(self, prompt_number: int, chunk: Chunk) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...


@dataclass(frozen=True)
class Job:
    prompts: list[Keywords]
    options: Keywords
    is_streamed: bool
    reply: Reply


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def given(**values: Any) -> Keywords:
    return {name: value for name, value in values.items() if value is not None}
