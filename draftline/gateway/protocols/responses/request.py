"""The body of a Responses request."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Job, Json, Keywords, given
from draftline.gateway.protocols.blocks import BlocksRequest
from draftline.gateway.protocols.conversation import Content, Conversation, Image, TemplateFields, tool_keywords
from draftline.gateway.protocols.fields import Fields, Items
from draftline.gateway.protocols.guides import ResponseFormat
from draftline.gateway.protocols.responses.reply import ResponsesReply
from draftline.gateway.protocols.responses.tools import CUSTOM_ARGUMENT, Tool, Toolbox, flat_name
from draftline.gateway.served_model import ServedModel

_LOG_PROBS = "message.output_text.logprobs"


class TextPart(Fields):
    without_effect = frozenset({"annotations", "logprobs", "parsed"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ImagePart(Fields):
    without_effect = frozenset({"detail"})

    type: Literal["input_image"]
    image_url: str


Parts = str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


def _content(parts: Parts) -> Content:
    if isinstance(parts, str):
        return parts
    return [Image(part.image_url) if isinstance(part, ImagePart) else part.text for part in parts]


class Item(Fields):
    without_effect = frozenset({"id", "status", "phase", "encrypted_content", "parsed_arguments"})


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, conversation: Conversation) -> None:
        conversation.extend(self.role, _content(self.content))


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Items[TextPart] = Field(default_factory=list)
    summary: Items[TextPart] = Field(default_factory=list)

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_reasoning("\n".join(part.text for part in self.content or self.summary))


class CallItem(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""

    def add_to(self, conversation: Conversation) -> None:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
        conversation.add_call(self.call_id, flat_name(self.name, self.namespace), arguments)


class ResultItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_result(self.call_id, _content(self.output))


def _typed(item: Any) -> Any:
    """A message may leave its type out."""
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


AnyItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Reasoning(Fields):
    without_effect = frozenset({"summary", "generate_summary"})

    effort: str | None = None


class Text(Fields):
    without_effect = frozenset({"verbosity"})

    format: ResponseFormat | None = None


class ResponsesRequest(BlocksRequest, TemplateFields):
    without_effect = BlocksRequest.without_effect | {
        "client_metadata",
        "stream_options",
        "max_tool_calls",
        "truncation",
    }
    not_built = {  # noqa: RUF012
        **BlocksRequest.not_built,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
    }

    input: str | Items[AnyItem]
    instructions: str | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: str | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: Items[str] = Field(default_factory=list)

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def formats(self) -> dict[str, ResponseFormat | None]:
        return super().formats() | {"text.format": self.text.format}

    def conversation(self) -> Keywords:
        conversation = Conversation()
        if self.instructions:
            conversation.extend("system", self.instructions)
        for item in self._items():
            item.add_to(conversation)
        choice: Any = self.tool_choice
        if isinstance(choice, NamedTool):
            choice = {"type": "function", "function": {"name": flat_name(choice.name, choice.namespace)}}
        tools = tool_keywords(self.toolbox.functions, choice, self.parallel_tool_calls)
        return conversation.keywords() | tools | given(reasoning_effort=self.reasoning.effort)

    async def job(self, model: ServedModel) -> Job:
        if _LOG_PROBS in self.include:
            raise ApiError(f"include: {_LOG_PROBS} is not supported; chat completions give logprobs", "include")
        options = await self.options(model, max_tokens=self.max_output_tokens, parse_reasoning=True)
        echoed = {"model": model.name_in_reply(options), **self._echoed(options)}
        reply = ResponsesReply(echoed, self.toolbox.origins, opens_turn=not self.continue_final_message)
        return Job([self.chat_prompt], options, self.stream, reply)

    def _items(self) -> Iterable[AnyItem]:
        if isinstance(self.input, str):
            return [MessageItem(type="message", role="user", content=self.input)]
        return self.input

    def _echoed(self, options: Keywords) -> Json:
        """A response repeats its request's settings."""
        echoed = self.model_dump(include={"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning"})
        echoed |= self.model_dump(include={"tools", "tool_choice", "text"}, exclude_defaults=True, by_alias=True)
        sampling = {"temperature": options["temperature"], "top_p": options.get("top_p", 1)}
        return {"tools": [], "tool_choice": "auto"} | echoed | sampling
