"""Chunks as a response object and its events."""

import json
import time
from collections.abc import Mapping
from itertools import count
from typing import Any

from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Json, given, new_id
from draftline.gateway.protocols.blocks import BlocksReply, Kind
from draftline.gateway.protocols.responses.tools import CUSTOM_ARGUMENT, Origin
from draftline_client import Chunk, ToolCall

_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
_BESIDE_TEXT: dict[Kind, Json] = {"reasoning": {}, "text": {"logprobs": []}}


class ResponsesReply(BlocksReply):
    def __init__(self, echoed: Json, origins: Mapping[str, Origin], opens_turn: bool) -> None:
        super().__init__(opens_turn)
        self._header = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "store": False}
        self._header |= echoed | {"error": None, "incomplete_details": None, "usage": None}
        self._origins = origins
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Json = {}

    def failure(self, error: ApiError) -> str:
        problem = {"code": "server_error", "message": str(error)}
        self._emit("response.failed", response=self._response("failed", error=problem))
        return self._flush()

    def _emit(self, name: str, /, **fields: Any) -> None:
        super()._emit(name, sequence_number=next(self._numbers), **fields)

    def _begin(self) -> None:
        for name in ("response.created", "response.in_progress"):
            self._emit(name, response=self._response("in_progress"))

    def _open_block(self, kind: Kind) -> None:
        if kind == "reasoning":
            self._open_item("rs_", type="reasoning", summary=[], content=[])
        else:
            self._open_item("msg_", type="message", role="assistant", content=[])
        self._emit_for_item("content_part.added", content_index=0, part=_part(kind, ""))

    def _add_text(self, kind: Kind, text: str) -> None:
        self._emit_for_item(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, **_BESIDE_TEXT[kind])

    def _close_block(self, kind: Kind, text: str, is_cut: bool) -> None:
        self._emit_for_item(f"{_PART_TYPES[kind]}.done", content_index=0, text=text, **_BESIDE_TEXT[kind])
        self._emit_for_item("content_part.done", content_index=0, part=_part(kind, text))
        self._close_item(status="incomplete" if is_cut else "completed", content=[_part(kind, text)])

    def _add_call(self, call: ToolCall) -> None:
        name, namespace, is_custom = self._origins.get(call.name, Origin(call.name))
        kind, field, value = "function_call", "arguments", call.arguments
        if is_custom:
            kind, field, value = "custom_tool_call", "input", json.loads(value)[CUSTOM_ARGUMENT]
        self._open_item("fc_", type=kind, call_id=call.id, **given(name=name, namespace=namespace), **{field: ""})
        self._emit_for_item(f"{kind}_{field}.delta", delta=value)
        self._emit_for_item(f"{kind}_{field}.done", name=name, **{field: value})
        self._close_item(status="completed", **{field: value})

    def _finish(self, last: Chunk) -> Json:
        usage = {
            "input_tokens": last.prompt_tokens,
            "input_tokens_details": {"cached_tokens": last.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._tokens,
            "output_tokens_details": {
                "reasoning_tokens": last.reasoning_tokens,
                "accepted_prediction_tokens": last.accepted_draft_tokens,
            },
            "total_tokens": last.prompt_tokens + self._tokens,
        }
        if last.finish_reason == "length":
            response = self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=usage)
        self._emit(f"response.{response['status']}", response=response)
        return response

    def _response(self, status: str, **fields: Any) -> Json:
        return self._header | {"status": status, "output": list(self._output)} | fields

    def _open_item(self, id_prefix: str, **fields: Any) -> None:
        self._item = {"id": new_id(id_prefix), "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=len(self._output), item=self._item)

    def _emit_for_item(self, name: str, /, **fields: Any) -> None:
        self._emit(f"response.{name}", item_id=self._item["id"], output_index=len(self._output), **fields)

    def _close_item(self, **fields: Any) -> None:
        self._emit("response.output_item.done", output_index=len(self._output), item=self._item | fields)
        self._output.append(self._item | fields)


def _part(kind: Kind, text: str) -> Json:
    return {"type": _PART_TYPES[kind], "text": text} | ({"annotations": []} if kind == "text" else {})
