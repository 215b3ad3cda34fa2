"""The engine in your own process, with no server."""

from collections.abc import Collection, Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np

from draftline.config import Settings, load_settings
from draftline.engine.engine import Engine
from draftline.serving.frontend import Frontend
from draftline.serving.protocol.channel import describe
from draftline_client import Generator
from draftline_client.errors import error_for
from draftline_client.inputs import Arrays


class LocalEngine(Generator):
    """Has the client's `generate`, `stream`, `tokenize`, `detokenize` and `model_info`.

    Takes `Settings`, or a model with top-level settings as keywords: `LocalEngine(model, draft="ngram")`.
    """

    def __init__(self, model: Settings | str | None = None, **overrides: Any) -> None:
        if isinstance(model, Settings):
            if overrides:
                raise TypeError(f"give Settings or keywords, got both Settings and {', '.join(overrides)}")
            self.settings = model
        else:
            self.settings = load_settings(overrides={"model": model and str(model), **overrides})
        self._frontend = Frontend(self.settings)
        try:
            self._frontend.engine.set_result(Engine(self.settings, tokenizer=self._frontend.tokenizer))
        except BaseException:
            self._frontend.close()
            raise

    def close(self) -> None:
        self._frontend.close()

    def _exchange(self, inputs: Arrays, outputs: list[str], request_id: str = "") -> "_Exchange":
        exchange = _Exchange(outputs)
        # The engine reads its inputs later, and the caller may have changed them by then.
        self._frontend.handle({name: np.array(array) for name, array in inputs.items()}, exchange, request_id)
        return exchange


class _Exchange:
    """The frontend's channel at one end, and the stream's source at the other."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.wanted = wanted
        self._events: SimpleQueue[Arrays | Exception | None] = SimpleQueue()
        self._is_cancelled = False

    def send(self, outputs: Arrays, is_last: bool) -> None:
        self._events.put(outputs)
        if is_last:
            self._events.put(None)

    def fail(self, error: BaseException) -> None:
        raised = error_for(describe(error)[1])
        raised.__cause__ = error
        self._events.put(raised)

    def is_cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True
        self._events.put(None)

    def __iter__(self) -> Iterator[Arrays]:
        while (event := self._events.get()) is not None and not self._is_cancelled:
            if isinstance(event, Exception):
                raise event
            yield event
