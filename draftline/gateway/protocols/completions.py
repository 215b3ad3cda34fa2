"""`POST /v1/completions`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from draftline.config import Settings
from draftline.gateway.embeds import read_embeds
from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Job, Json, Keywords
from draftline.gateway.protocols.choices import ChoicesReply, ChoicesRequest
from draftline.gateway.protocols.fields import Items
from draftline.gateway.protocols.scores import TextOffsets, completion_log_probs, generated_scores, prompt_log_probs
from draftline.gateway.served_model import ServedModel
from draftline_client import Chunk


class CompletionRequest(ChoicesRequest):
    without_effect = ChoicesRequest.without_effect | {"parallel_tool_calls"}
    not_built = {  # noqa: RUF012
        **ChoicesRequest.not_built,
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
    }

    prompt: str | Items[str] | Items[int] | Items[Items[int]] = Field("", union_mode="left_to_right")
    prompt_embeds: str | Items[str] | None = None
    add_special_tokens: bool | None = None
    logprobs: int | None = None
    echo: bool = False

    @property
    def top_log_probs(self) -> int | None:
        return self.logprobs

    async def job(self, model: ServedModel) -> Job:
        prompts = await self._prompts(model.settings)
        options = await self.options(model, {"max_tokens": 16}, **self.choice_options())
        if self.echo and (self.logprobs is not None or self.max_tokens == 0):
            # Scorers such as lm-eval drop the last entry, so an end token needs one too.
            alternatives = max(self.logprobs or 0, self.prompt_logprobs or 0)
            options |= {"prompt_logprobs": alternatives, "return_end_token": True}
        echoes = await asyncio.gather(*(_text_of(prompt, model) for prompt in prompts)) if self.echo else []
        return Job(prompts, options, self.stream, CompletionReply(self, model.name_in_reply(options), echoes))

    async def _prompts(self, settings: Settings) -> list[Keywords]:
        given: Any = self.prompt_embeds or self.prompt
        if not given or (self.prompt_embeds and self.prompt):
            raise ApiError("give either prompt or prompt_embeds, and not an empty one", "prompt")
        items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(items) > (most := settings.engine.max_batch_size):
            raise ApiError(f"{len(items)} prompts came, above engine.max_batch_size ({most})", "prompt")
        if not self.prompt_embeds:
            text = {"add_special_tokens": self.add_special_tokens}
            return [text | {"prompt": item} if isinstance(item, str) else {"input_ids": item} for item in items]
        if self.echo:
            raise ApiError("echo needs a prompt of text or ids, not prompt_embeds", "echo")
        # A small file may unpack to a large tensor.
        tensors = await asyncio.to_thread(lambda: list(read_embeds(items, settings.limits.max_embedding_bytes)))
        return [{"input_embeds": rows} for rows in tensors]


async def _text_of(prompt: Keywords, model: ServedModel) -> str:
    return prompt["prompt"] if "prompt" in prompt else await model.client.detokenize(prompt["input_ids"])


class CompletionReply(ChoicesReply):
    id_prefix, whole_kind, event_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, model: str, echoes: Sequence[str]) -> None:
        super().__init__(request, model)
        self._alternatives, self._prompt_alternatives = request.logprobs, request.prompt_logprobs
        self._echoes = echoes
        self._offsets: dict[int, TextOffsets] = {}

    def _content(self, index: int, chunk: Chunk, is_first: bool) -> Json:
        echo = self._echoes[index // self._n] if is_first and self._echoes else ""
        log_probs = None if self._alternatives is None else self._log_probs(index, chunk, echo)
        content: Json = {"text": echo + chunk.text, "logprobs": log_probs}
        if chunk.prompt_scores and self._prompt_alternatives is not None:
            content["prompt_logprobs"] = prompt_log_probs(chunk.prompt_scores, self._prompt_alternatives)
        return content

    def _log_probs(self, index: int, chunk: Chunk, echo: str) -> Json:
        prompt_scores = (chunk.prompt_scores if self._echoes else None) or ()
        echoed = [replace(token, top=token.top[: self._alternatives]) for token in prompt_scores]
        generated = generated_scores(chunk)
        offsets = self._offsets.setdefault(index, TextOffsets(len(echo))).find(generated, chunk.text)
        return completion_log_probs(echoed + generated, TextOffsets().find(echoed, echo) + offsets)
