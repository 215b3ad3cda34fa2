"""Chunks as a message and its events."""

import json

from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Json, new_id
from draftline.gateway.protocols.blocks import BlocksReply, Kind
from draftline_client import Chunk, ToolCall

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_BLOCK_TYPES = {"reasoning": "thinking", "text": "text"}


class MessagesReply(BlocksReply):
    def __init__(self, model: str, opens_turn: bool) -> None:
        super().__init__(opens_turn)
        self._header = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._content: list[Json] = []

    def failure(self, error: ApiError) -> str:
        self._emit("error", error=error.anthropic_body["error"])
        return self._flush()

    def _begin(self) -> None:
        usage = {"input_tokens": 0, "output_tokens": 0}  # The counts come with the last chunk.
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        self._emit("message_start", message=self._header | empty)

    def _open_block(self, kind: Kind) -> None:
        self._emit("content_block_start", index=len(self._content), content_block=_block(kind, ""))

    def _add_text(self, kind: Kind, text: str) -> None:
        name = _BLOCK_TYPES[kind]
        self._emit("content_block_delta", index=len(self._content), delta={"type": f"{name}_delta", name: text})

    def _close_block(self, kind: Kind, text: str, is_cut: bool) -> None:
        self._keep(_block(kind, text))

    def _add_call(self, call: ToolCall) -> None:
        block, index = {"type": "tool_use", "id": call.id, "name": call.name}, len(self._content)
        self._emit("content_block_start", index=index, content_block={**block, "input": {}})
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
        self._emit("content_block_delta", index=index, delta=delta)
        self._keep({**block, "input": json.loads(call.arguments)})

    def _finish(self, last: Chunk) -> Json:
        word = last.stop_reason if isinstance(last.stop_reason, str) and last.finish_reason == "stop" else None
        reason = "stop_sequence" if word else _STOP_REASONS[str(last.finish_reason)]
        ending = {"stop_reason": reason, "stop_sequence": word}
        usage = {
            "input_tokens": last.prompt_tokens - last.cached_tokens,  # Clients add the three up.
            "cache_read_input_tokens": last.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._tokens,
        }
        self._emit("message_delta", delta=ending, usage=usage)
        self._emit("message_stop")
        return {**self._header, "content": self._content, **ending, "usage": usage}

    def _keep(self, block: Json) -> None:
        self._emit("content_block_stop", index=len(self._content))
        self._content.append(block)


def _block(kind: Kind, text: str) -> Json:
    name = _BLOCK_TYPES[kind]
    return {"type": name, name: text} | ({"signature": ""} if kind == "reasoning" else {})
