"""`generate` and `stream`, over any way of reaching the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

from typing_extensions import Self, Unpack

from draftline_client import queries
from draftline_client.answer import Answer, Chunk, join_chunks, read_chunks, wanted_outputs
from draftline_client.errors import CancelledError
from draftline_client.inputs import Arrays, generation_inputs
from draftline_client.options import Array, Options, PromptOptions


class Exchange(Protocol):
    """One request's responses."""

    def __iter__(self) -> Iterator[Arrays]: ...

    def cancel(self) -> None: ...


class Stream:
    """The chunks of one request. Leaving its `with` block, or dropping it, cancels what is left."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._unread = (chunk for outputs in exchange for chunk in read_chunks(outputs))
        self._read: list[Chunk] = []
        self._cancelled = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            chunk = next(self._unread)
        except CancelledError:
            if self._cancelled:
                raise StopIteration from None
            raise
        self._read.append(chunk)
        return chunk

    def answer(self) -> Answer:
        """Reads to the end and joins all chunks. After `cancel`, its `finish_reason` is None."""
        for _ in self:
            pass
        return join_chunks(self._read or [Chunk("", [])])

    def cancel(self) -> None:
        """Stops the server's work and ends the iteration. Any thread may call it."""
        self._cancelled = True
        self._exchange.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()


class Generator(ABC):
    """Thread-safe. `prompt` is raw text; `messages=` applies the chat template instead."""

    def generate(self, prompt: str | None = None, **options: Unpack[Options]) -> Answer:
        with self._start(prompt, options, is_streamed=False) as stream:
            return stream.answer()

    def stream(self, prompt: str | None = None, **options: Unpack[Options]) -> Stream:
        """Sends the request at once; errors from the server are raised while iterating."""
        return self._start(prompt, options, is_streamed=True)

    def tokenize(self, prompt: str | None = None, **options: Unpack[PromptOptions]) -> list[int]:
        """The ids that `generate` would read, even if the context could not hold them."""
        return self._query(queries.tokenize(prompt, options))

    def detokenize(self, ids: Array, skip_special_tokens: bool = False) -> str:
        return self._query(queries.detokenize(ids, skip_special_tokens))

    def model_info(self) -> dict[str, Any]:
        """The context length, the tokenizer's facts, the formats and the checkpoint's sampling defaults."""
        return self._query(queries.MODEL_INFO)

    def _query(self, query: queries.Query) -> Any:
        (outputs,) = self._exchange(query.inputs, [query.output])
        return query.read(outputs[query.output])

    def _start(self, prompt: str | None, options: Options, is_streamed: bool) -> Stream:
        inputs = generation_inputs(prompt, options, is_streamed)
        return Stream(self._exchange(inputs, wanted_outputs(inputs, options), options.get("request_id") or ""))

    @abstractmethod
    def _exchange(self, inputs: Arrays, outputs: list[str], request_id: str = "") -> Exchange: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
