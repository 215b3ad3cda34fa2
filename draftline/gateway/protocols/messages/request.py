"""The body of a Messages request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from draftline.gateway.protocols.base import Job, Json, Keywords, given
from draftline.gateway.protocols.blocks import BlocksRequest
from draftline.gateway.protocols.conversation import Conversation, Image, TemplateFields, function_tool, tool_keywords
from draftline.gateway.protocols.fields import Fields, Items, note_ignored
from draftline.gateway.protocols.guides import ResponseFormat
from draftline.gateway.protocols.messages.reply import MessagesReply
from draftline.gateway.served_model import ServedModel

# Claude Code's first system block changes between requests, so no prefix would ever be found in the cache.
_BILLING_HEADER = "x-anthropic-billing-header"


class Block(Fields):
    without_effect = frozenset({"cache_control", "citations", "signature", "caller", "data", "parsed_output"})


class TextBlock(Block):
    type: Literal["text"]
    text: str

    @property
    def part(self) -> str:
        return self.text


class Base64Source(Fields):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(Fields):
    type: Literal["url"]
    url: str


class ImageBlock(Block):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    @property
    def part(self) -> Image:
        source = self.source
        return Image(source.url if isinstance(source, UrlSource) else f"data:{source.media_type};base64,{source.data}")


class ThinkingBlock(Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = ""
    is_error: bool = False

    @property
    def parts(self) -> list[str | Image]:
        parts = [self.content] if isinstance(self.content, str) else [block.part for block in self.content]
        return ["Error:", *parts] if self.is_error else [*parts]  # Chat templates have no such flag.


AnyBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Fields):
    role: Literal["system", "user", "assistant"]
    content: str | Items[AnyBlock]

    def add_to(self, conversation: Conversation) -> None:
        if isinstance(self.content, str):
            conversation.extend(self.role, self.content)
            return
        for block in self.content:
            match block:
                case ThinkingBlock():
                    conversation.add_reasoning(block.thinking)
                case ToolUseBlock():
                    conversation.add_call(block.id, block.name, block.input)
                case ToolResultBlock():
                    conversation.add_result(block.tool_use_id, block.parts)
                case _:
                    conversation.extend(self.role, [block.part])


class Tool(Fields):
    without_effect = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})

    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @property
    def as_openai(self) -> Any:
        named = {"type": "function", "function": {"name": self.name}}
        return {"any": "required", "tool": named}.get(self.type, self.type)


class Thinking(Fields):
    without_effect = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = None


class OutputConfig(Fields):
    effort: str | None = None
    format: ResponseFormat | None = None


class CountRequest(BlocksRequest, TemplateFields):
    """`count_tokens` takes the same body, without the need for `max_tokens`."""

    without_effect = BlocksRequest.without_effect | {"context_management"}
    not_built = {**BlocksRequest.not_built, "mcp_servers": ([],), "container": ()}  # noqa: RUF012

    messages: Items[Turn]
    system: str | Items[TextBlock] = ""
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    stop_sequences: Items[str] = Field(default_factory=list)

    def formats(self) -> dict[str, ResponseFormat | None]:
        own = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return super().formats() | own

    def stop_words(self) -> list[str]:
        return super().stop_words() + self.stop_sequences

    def conversation(self) -> Keywords:
        conversation = Conversation()
        for text in [self.system] if isinstance(self.system, str) else [block.text for block in self.system]:
            if text and not text.startswith(_BILLING_HEADER):
                conversation.extend("system", text)
        for turn in self.messages:
            turn.add_to(conversation)
        choice, thinks = self.tool_choice, self.thinking.type != "disabled"
        tools = tool_keywords(self._functions(), choice.as_openai, not choice.disable_parallel_tool_use)
        # In this protocol, a last turn of the assistant's is the beginning of the answer.
        is_prefilled = bool(self.messages) and self.messages[-1].role == "assistant"
        template = given(
            chat_template_kwargs={"enable_thinking": thinks, "thinking": thinks},  # Templates read one or the other.
            reasoning_effort=self.output_config.effort if thinks else None,
            thinking_budget=self.thinking.budget_tokens,
            continue_final_message=is_prefilled or None,
        )
        return conversation.keywords() | tools | template

    async def job(self, model: ServedModel) -> Job:
        options = await self.options(model, parse_reasoning=True)
        reply = MessagesReply(
            model.name_in_reply(options), opens_turn=not self.chat_prompt.get("continue_final_message")
        )
        return Job([self.chat_prompt], options, self.stream, reply)

    def _functions(self) -> list[Json]:
        functions = []
        for tool in self.tools:
            if tool.type == "custom":
                functions.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
            else:
                note_ignored("hosted tool", tool.type)
        return functions


class MessagesRequest(CountRequest):
    max_tokens: int
