"""`POST /v1/chat/completions`."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Job, Json, Keywords, given
from draftline.gateway.protocols.choices import ChoicesReply, ChoicesRequest, TextPart
from draftline.gateway.protocols.conversation import Conversation, Image, TemplateFields, tool_keywords
from draftline.gateway.protocols.fields import Fields, Items
from draftline.gateway.protocols.scores import chat_log_probs, generated_scores, prompt_log_probs
from draftline.gateway.served_model import ServedModel
from draftline_client import Chunk, ToolCall

_ABOUT_REASONING = {"include_reasoning", "reasoning_effort", "chat_template_kwargs"}
_NOT_FOR_THE_TEMPLATE = {"annotations", "parsed", "cache_control", "provider_specific_fields"}
"""Clients leave these on the messages that they send back."""


class ImageUrl(Fields):
    without_effect = frozenset({"detail"})

    url: str


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    @property
    def image(self) -> Image:
        return Image(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # The chat template may have a use for `name` and the like.

    role: str
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None

    def add_to(self, conversation: Conversation) -> None:
        extras = (self.model_extra or {}).items()
        fields = {name: value for name, value in extras if value is not None and name not in _NOT_FOR_THE_TEMPLATE}
        if isinstance(self.content, list):
            parts = [part.image if isinstance(part, ImagePart) else part.text for part in self.content]
            conversation.add(self.role, parts, fields)
        else:
            conversation.add(self.role, self.content, fields)


class ChatFields(TemplateFields):
    """All that makes the prompt."""

    messages: Items[Message]
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None

    def conversation(self) -> Keywords:
        conversation = Conversation()
        for message in self.messages:
            message.add_to(conversation)
        tools = tool_keywords(self.tools, self.tool_choice, self.parallel_tool_calls)
        return conversation.keywords() | tools | given(reasoning_effort=self.reasoning_effort)


class ChatRequest(ChoicesRequest, ChatFields):
    not_built = {  # noqa: RUF012
        **ChoicesRequest.not_built,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "echo": (False,),
        "suffix": ("",),
        "prompt_embeds": (),
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    @property
    def top_log_probs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    async def job(self, model: ServedModel) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        parses = model.settings.server.parse_reasoning or bool(_ABOUT_REASONING & self.model_fields_set)
        options = await self.options(
            model,
            max_tokens=self.max_completion_tokens,
            parse_reasoning=parses or None,
            **self.choice_options(),
        )
        return Job([self.chat_prompt], options, self.stream, ChatReply(self, model.name_in_reply(options)))


class ChatReply(ChoicesReply):
    id_prefix, whole_kind, event_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: str) -> None:
        super().__init__(request, model)
        self._is_streamed, self._is_scored = request.stream, request.logprobs
        self._shows_reasoning = request.include_reasoning
        self._prompt_alternatives = request.prompt_logprobs or 0
        self._opens_turn = not request.continue_final_message
        self._with_text: set[int] = set()
        self._calls: Counter[int] = Counter()

    def _content(self, index: int, chunk: Chunk, is_first: bool) -> Json:
        text = chunk.text
        # Templates that end in "Assistant:" leave the space to the model.
        if index not in self._with_text and self._opens_turn and (text := text.lstrip(" ")):
            self._with_text.add(index)
        message: Json = {"role": "assistant", "content": text} if is_first else {"content": text}
        if chunk.reasoning and self._shows_reasoning:
            message["reasoning"] = chunk.reasoning
        if chunk.tool_calls:
            message["tool_calls"] = [self._call(index, call) for call in chunk.tool_calls]
            if not (text or self._is_streamed):
                message["content"] = None
        log_probs = chat_log_probs(generated_scores(chunk)) if self._is_scored else None
        return {"delta" if self._is_streamed else "message": message, "logprobs": log_probs}

    def _beside_choices(self, first: Chunk) -> Json:
        scores = first.prompt_scores
        return {"prompt_logprobs": prompt_log_probs(scores, self._prompt_alternatives)} if scores else {}

    def _call(self, index: int, call: ToolCall) -> Json:
        place = {"index": self._calls[index]} if self._is_streamed else {}
        self._calls[index] += 1
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
