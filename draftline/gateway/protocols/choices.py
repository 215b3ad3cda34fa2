"""What chat completions and completions share: a reply that is a list of choices."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import PositiveInt

from draftline.gateway.errors import ApiError
from draftline.gateway.protocols.base import Json, Keywords, Reply, encode, given, new_id
from draftline.gateway.protocols.fields import Fields, Items
from draftline.gateway.protocols.request import GenerationRequest
from draftline_client import Answer, Chunk


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: str | Items[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesRequest(GenerationRequest):
    takes_model_defaults = False

    n: PositiveInt = 1
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    prompt_logprobs: int | None = None

    @property
    @abstractmethod
    def top_log_probs(self) -> int | None:
        """How many alternatives to give for each token; None gives no log-probabilities at all."""

    def choice_options(self) -> Keywords:
        options = given(
            num_return_sequences=self.n if self.n > 1 else None,
            prediction=self.prediction and self.prediction.text,
            prompt_logprobs=self.prompt_logprobs,
        )
        if self.top_log_probs is not None:
            options |= {"return_log_probs": True, "return_token_bytes": True, "num_top_log_probs": self.top_log_probs}
        return options


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    event_kind: ClassVar[str]

    def __init__(self, request: ChoicesRequest, model: str) -> None:
        self._n, self._wants_usage = request.n, request.stream_options.include_usage
        self._header = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._event_start = f"data: {encode(self._header | {'object': self.event_kind})[:-1]},"
        self._begun: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._tokens = 0

    def whole(self, answers: Sequence[Answer]) -> Json:
        choices = [self._choice(number, part) for number, answer in enumerate(answers) for part in answer.sequences]
        beside = self._beside_choices(answers[0])
        return self._header | {"object": self.whole_kind, "choices": choices, "usage": self._usage()} | beside

    def events(self, prompt_number: int, chunk: Chunk) -> str:
        fields = {"choices": [self._choice(prompt_number, chunk)]}
        return self._event(fields | self._beside_choices(chunk) if chunk.prompt_scores else fields)

    def end(self) -> str:
        usage = self._event({"choices": [], "usage": self._usage()}) if self._wants_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return f"data: {encode(error.openai_body)}\n\n"

    @abstractmethod
    def _content(self, index: int, chunk: Chunk, is_first: bool) -> Json:
        """A choice's own fields, `logprobs` among them."""

    def _beside_choices(self, first: Chunk) -> Json:
        return {}

    def _event(self, fields: Json) -> str:
        return f"{self._event_start}{encode(fields)[1:]}\n\n"

    def _choice(self, prompt_number: int, chunk: Chunk) -> Json:
        index = prompt_number * self._n + chunk.sequence_index
        choice = self._content(index, chunk, index not in self._begun)
        choice["index"], choice["finish_reason"] = index, chunk.finish_reason
        self._begun.add(index)
        self._tokens += len(chunk.token_ids)
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
            self._counts.update(
                reasoning=chunk.reasoning_tokens, drafts=chunk.draft_tokens, accepted=chunk.accepted_draft_tokens
            )
            if chunk.sequence_index == 0:  # A prompt counts once, however many choices it has.
                self._counts.update(prompt=chunk.prompt_tokens, cached=chunk.cached_tokens)
        return choice

    def _usage(self) -> Json:
        counts = self._counts
        return {
            "prompt_tokens": counts["prompt"],
            "completion_tokens": self._tokens,
            "total_tokens": counts["prompt"] + self._tokens,
            "prompt_tokens_details": {"cached_tokens": counts["cached"]},
            "completion_tokens_details": {
                "reasoning_tokens": counts["reasoning"],
                "accepted_prediction_tokens": counts["accepted"],
                "rejected_prediction_tokens": counts["drafts"] - counts["accepted"],
            },
        }
