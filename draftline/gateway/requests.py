"""The bodies of OpenAI's requests, and the client options that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from draftline.gateway.errors import ApiError

_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    "parallel_tool_calls",
}
# Some clients send these for features that they are not using.
_TURNED_OFF: dict[str, list[Any]] = {"tools": [[]], "tool_choice": ["none", "auto"], "best_of": [1], "suffix": [""]}
_SAME_NAME = {
    *("top_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("min_tokens", "ignore_eos", "priority", "cache_salt", "num_draft_tokens"),
}


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A schema put one level too high would otherwise go unenforced.

    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")
    name: Any = None
    description: Any = None
    strict: Any = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    """Where llama.cpp's clients put it."""

    def options(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.definition is not None and self.json_schema is None:
            return {"json_schema": self.definition}
        if self.type == "json_object" and self.json_schema is None:
            return {"json_schema": JsonSchema.model_validate({}).definition}
        if self.json_schema is None:
            raise ApiError("response_format of type json_schema needs json_schema.schema", "response_format")
        return {"json_schema": self.json_schema.definition}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    """The server checks the ranges."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = None
    n: PositiveInt = 1
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Beyond OpenAI's API; all but the last are spelt as in vLLM.
    top_k: int = Field(0, ge=-1)
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    priority: int | None = None
    cache_salt: str | None = Field(None, min_length=1)
    num_draft_tokens: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if value is not None and name not in _WITHOUT_EFFECT and value not in _TURNED_OFF.get(name, ())
        }

    @property
    def stop_words(self) -> list[str]:
        return [word for word in ([self.stop] if isinstance(self.stop, str) else self.stop) if word]

    @property
    def top_log_probs(self) -> int | None:
        """How many alternatives to give for each token; None gives no log-probabilities at all."""
        return None

    def options(self) -> dict[str, Any]:
        """Each tensor costs both ends time, so what the server takes for granted is left out."""
        options = {name: getattr(self, name) for name in _SAME_NAME & self.model_fields_set}
        options |= self.response_format.options()
        if self.top_log_probs is not None:
            options |= {"return_log_probs": True, "return_token_bytes": True, "num_top_log_probs": self.top_log_probs}
        return options | {
            "max_tokens": self.max_tokens,
            "num_return_sequences": self.n if self.n > 1 else None,
            "temperature": self.temperature,
            "top_k": (max(self.top_k, 0) or None) if self.top_p else 1,  # On the wire, a top_p of 0 keeps every token.
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop_words": self.stop_words or None,
            # OpenAI's two penalties leave the prompt out; a repetition penalty usually counts it.
            "penalty_scope": "generated" if self.presence_penalty or self.frequency_penalty else None,
        }


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # The chat template may have a use for `name` and the like.

    role: str
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None


class ChatRequest(GenerationRequest):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def top_log_probs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        newer_name = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super().options() | newer_name


class CompletionRequest(GenerationRequest):
    prompt: str | list[str] | list[int] | list[list[int]] = Field("", union_mode="left_to_right")
    prompt_embeds: str | list[str] | None = None
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def top_log_probs(self) -> int | None:
        return self.logprobs
