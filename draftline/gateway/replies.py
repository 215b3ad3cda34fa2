"""Chunks from the server, as OpenAI's response objects."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from draftline.gateway.choice_text import ChoiceText
from draftline.gateway.requests import GenerationRequest
from draftline_client import Answer, Chunk

Json = dict[str, Any]

_LOWEST_LOG_PROB = -9999.0  # JSON has no infinity.


class _Token(NamedTuple):
    data: bytes
    log_prob: float

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    def described(self) -> Json:
        return {"token": self.text, "logprob": self.log_prob, "bytes": list(self.data)}


class Reply(ABC):
    """One request's reply: either `whole`, or an `event` for each chunk."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    event_kind: ClassVar[str]
    strips_start: ClassVar[bool]

    def __init__(self, request: GenerationRequest, model: str) -> None:
        self.request = request
        self._header = {"id": f"{self.id_prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}
        self._texts: dict[int, ChoiceText] = defaultdict(partial(ChoiceText, request.stop_words, self.strips_start))
        self._prompt_tokens = self._completion_tokens = 0

    def whole(self, answers: Sequence[Answer]) -> Json:
        """Takes one answer for each prompt."""
        choices = [self._choice(number, part) for number, answer in enumerate(answers) for part in answer.sequences]
        return self._header | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def event(self, prompt_number: int, chunk: Chunk) -> Json:
        return self._header | {"object": self.event_kind, "choices": [self._choice(prompt_number, chunk)]}

    def usage_event(self) -> Json:
        return self._header | {"object": self.event_kind, "choices": [], "usage": self._usage()}

    def _choice(self, prompt_number: int, chunk: Chunk) -> Json:
        index = prompt_number * self.request.n + chunk.sequence_index
        is_first = index not in self._texts
        text = self._texts[index].push(chunk.text, is_last=chunk.finish_reason is not None)
        self._completion_tokens += len(chunk.token_ids)
        if chunk.sequence_index == 0:  # A prompt counts once, however many choices it has.
            self._prompt_tokens += chunk.prompt_tokens
        content = self._content(index, text, is_first)
        log_probs = None if self.request.top_log_probs is None else self._log_probs(index, list(_scored(chunk)))
        return {"index": index, **content, "logprobs": log_probs, "finish_reason": chunk.finish_reason}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    @abstractmethod
    def _content(self, index: int, text: str, is_first: bool) -> Json: ...

    @abstractmethod
    def _log_probs(self, index: int, scored: list[tuple[_Token, list[_Token]]]) -> Json: ...


class ChatReply(Reply):
    id_prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    strips_start = True  # Templates that end in "Assistant:" leave the space to the model.

    def _content(self, index: int, text: str, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self.request.stream else "message": message}

    def _log_probs(self, index: int, scored: list[tuple[_Token, list[_Token]]]) -> Json:
        return {
            "content": [
                token.described() | {"top_logprobs": [rival.described() for rival in top]} for token, top in scored
            ]
        }


class CompletionReply(Reply):
    id_prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"
    strips_start = False

    def __init__(self, request: GenerationRequest, model: str, echoes: Sequence[str]) -> None:
        super().__init__(request, model)
        self._echoes = echoes
        self._offsets: Counter[int] = Counter()

    def _content(self, index: int, text: str, is_first: bool) -> Json:
        return {"text": self._echoes[index // self.request.n] + text if is_first else text}

    def _log_probs(self, index: int, scored: list[tuple[_Token, list[_Token]]]) -> Json:
        offsets = []
        for token, _ in scored:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token, _ in scored],
            "token_logprobs": [token.log_prob for token, _ in scored],
            "top_logprobs": [{rival.text: rival.log_prob for rival in (*top, token)} for token, top in scored],
            "text_offset": offsets,
        }


def _scored(chunk: Chunk) -> Iterator[tuple[_Token, list[_Token]]]:
    """Each token with the likeliest ones at its position."""
    for position, (data, log_prob) in enumerate(zip(chunk.token_bytes or (), chunk.log_probs or (), strict=True)):
        top = []
        if chunk.top_log_probs and chunk.top_token_bytes:
            pairs = zip(chunk.top_token_bytes[position], chunk.top_log_probs[position].values(), strict=False)
            top = [_token(*pair) for pair in pairs]
        yield _token(data, log_prob), top


def _token(data: bytes, log_prob: float) -> _Token:
    return _Token(data, max(log_prob, _LOWEST_LOG_PROB))
