"""What Responses and Messages share: one answer, written as blocks of reasoning, text and calls."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from draftline.gateway.protocols.base import Json, Reply, encode
from draftline.gateway.protocols.request import GenerationRequest
from draftline_client import Answer, Chunk, ToolCall

Kind = Literal["reasoning", "text"]


class BlocksRequest(GenerationRequest):
    not_built = {  # noqa: RUF012
        **GenerationRequest.not_built,
        "n": (1,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
    }


class BlocksReply(Reply):
    """A whole answer goes through the same steps as a streamed one, and its events are dropped."""

    def __init__(self, opens_turn: bool) -> None:
        self._tokens = 0
        self._strips_start = opens_turn  # Templates that end in "Assistant:" leave the space to the model.
        self._has_begun = False
        self._open: Kind | None = None
        self._pieces: list[str] = []
        self._unsent: list[Json] = []
        self._final: Json = {}

    def whole(self, answers: Sequence[Answer]) -> Json:
        self._take(answers[0])
        return self._final

    def events(self, prompt_number: int, chunk: Chunk) -> str:
        self._take(chunk)
        return self._flush()

    def end(self) -> str:
        return ""

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open_block(self, kind: Kind) -> None: ...

    @abstractmethod
    def _add_text(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _close_block(self, kind: Kind, text: str, is_cut: bool) -> None: ...

    @abstractmethod
    def _add_call(self, call: ToolCall) -> None: ...

    @abstractmethod
    def _finish(self, last: Chunk) -> Json:
        """Returns the whole answer."""

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._unsent.append({"type": name, **fields})

    def _flush(self) -> str:
        events, self._unsent = self._unsent, []
        return "".join(f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events)

    def _take(self, chunk: Chunk) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin()
        self._tokens += len(chunk.token_ids)
        if chunk.reasoning:
            self._write("reasoning", chunk.reasoning)
        if text := chunk.text.lstrip(" ") if self._strips_start else chunk.text:
            self._strips_start = False
            self._write("text", text)
        for call in chunk.tool_calls:
            self._close()
            self._add_call(call)
        if chunk.finish_reason:
            self._close(is_cut=chunk.finish_reason == "length")
            self._final = self._finish(chunk)

    def _write(self, kind: Kind, text: str) -> None:
        if kind != self._open:
            self._close()
            self._open = kind
            self._open_block(kind)
        self._pieces.append(text)
        self._add_text(kind, text)

    def _close(self, is_cut: bool = False) -> None:
        if self._open:
            self._close_block(self._open, "".join(self._pieces), is_cut)
            self._open, self._pieces = None, []
