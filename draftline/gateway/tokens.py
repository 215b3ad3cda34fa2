"""The routes that ask the tokenizer and generate nothing."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from draftline.config.limits import Limits
from draftline.gateway.admission import Admission
from draftline.gateway.bodies import read_body
from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.chat import ChatFields
from draftline.gateway.protocols.fields import Fields, Items
from draftline.gateway.protocols.messages.request import CountRequest
from draftline.gateway.served_model import ServedModel


class _Query(Fields):
    not_built = {"return_token_strs": (False,), "chat_template": (), "mm_processor_kwargs": ({},)}  # noqa: RUF012

    model: str | None = None


class _TokenizeText(_Query):
    prompt: str
    add_special_tokens: bool | None = None


class _TokenizeChat(_Query, ChatFields):
    not_built = {**_Query.not_built, "prompt": ()}  # noqa: RUF012


class _Detokenize(_Query):
    tokens: Items[int]
    skip_special_tokens: bool = False


Body = TypeVar("Body", bound=_Query | CountRequest)


class TokenRoutes:
    def __init__(self, model: ServedModel, admission: Admission) -> None:
        self._model = model
        self._admission = admission

    async def tokenize(self, http: Request) -> Response:
        async with self._read(http, _text_or_chat) as body:
            if isinstance(body, _TokenizeChat):
                ids = await self._model.client.tokenize(**body.chat_prompt)
            else:
                ids = await self._model.client.tokenize(body.prompt, add_special_tokens=body.add_special_tokens)
        context = (await self._model.info())["max_context"]
        return JSONResponse({"count": len(ids), "max_model_len": context, "tokens": ids})

    async def detokenize(self, http: Request) -> Response:
        async with self._read(http, _Detokenize.model_validate_json) as body:
            return JSONResponse({"prompt": await self._model.client.detokenize(body.tokens, body.skip_special_tokens)})

    async def count_tokens(self, http: Request) -> Response:
        async with self._read(http, CountRequest.model_validate_json) as body:
            return JSONResponse({"input_tokens": len(await self._model.client.tokenize(**body.chat_prompt))})

    async def tokenizer_info(self, _: Request) -> Response:
        return JSONResponse((await self._model.info())["tokenizer"])

    @asynccontextmanager
    async def _read(self, http: Request, validate: Callable[..., Body]) -> AsyncIterator[Body]:
        data = await read_body(http, self._model.settings.limits)
        async with self._admission.admit():
            body = await data.parse(validate)
            self._model.resolve(body.model)
            yield body


def _text_or_chat(data: bytearray, context: Limits) -> _TokenizeText | _TokenizeChat:
    try:
        body: Any = from_json(data)
    except ValueError as error:
        raise ApiError(f"the body: Invalid JSON: {error}") from error
    is_chat = isinstance(body, dict) and body.get("messages") is not None
    return _TokenizeChat.model_validate(body, context=context) if is_chat else _TokenizeText.model_validate(body)
