"""Requests that are built to cost much, and a trial of what they cost the others."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from statistics import median

import numpy as np

from draftline.config.limits import Limits
from draftline_client import Client, InvalidRequestError, RequestError
from scripts.checking.traffic import Options

_STREAMS, _ANSWERS = 16, 4
_COPIES = 2
_USUAL_PROBES = 9
_SECONDS_BETWEEN_SAMPLES = 0.02


@dataclass(frozen=True)
class Bounds:
    seconds: float
    delay_seconds: float
    memory_mib: float


@dataclass(frozen=True)
class Cost:
    name: str
    seconds: float
    """Until the last copy was refused."""
    delay_seconds: float
    """How much longer than usual the slowest short request took meanwhile."""
    memory_mib: float
    """The most that the server's memory rose meanwhile."""

    def faults(self, bounds: Bounds) -> Iterator[str]:
        if self.seconds > bounds.seconds:
            yield f"{self.name!r} took {self.seconds:.1f} s to refuse"
        if self.delay_seconds > bounds.delay_seconds:
            yield f"{self.name!r} delayed a short request by {self.delay_seconds:.1f} s"
        if self.memory_mib > bounds.memory_mib:
            yield f"{self.name!r} took {self.memory_mib:.0f} MiB"


def hostile_requests() -> Iterator[tuple[str, Options]]:
    """Each must be refused. The texts are as large as the default limits allow, so that their size alone passes."""
    limits, hello = Limits(), {"messages": [{"role": "user", "content": "Hello"}]}
    size = limits.max_prompt_bytes - 2**10

    def chat(text: str, turns: int = 1) -> Options:
        content = text * ((size // turns - 40) // len(text))
        return {"messages": [{"role": "user", "content": content}] * turns}

    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": {"type": "object"}}
    schema = {"$defs": links, "$ref": "#/$defs/d0"}
    yield "a chain of 5,000 $refs", hello | {"json_schema": schema}
    yield "the same in a forced tool", hello | {"tools": [_tool(schema)], "tool_choice": "required"}
    yield "a grammar of 20,000 rules", hello | {"grammar": _chain_of_rules(20_000)}
    yield "a grammar that never compiles", hello | {"grammar": _chain_of_rules(5000)}
    yield "4 MiB of words", {"prompt": "word " * (size // 5)}
    yield "4 MiB of one letter", {"prompt": "q" * size}
    yield "4 MiB of typed image markers", chat("<image>")
    yield "4 MiB in the most turns", chat("word ", limits.max_messages)
    yield "4 MiB of empty lists in a tool", hello | {"tools": [_tool({"examples": [[]] * (size // 4)})]}
    yield "4 MiB of them in a schema", hello | {"json_schema": {"enum": [[]] * (size // 4)}}
    yield "4 MiB of prediction", hello | {"prediction": "word " * (size // 5)}
    yield "4 million ids", {"input_ids": np.ones(2**22, np.int32)}
    yield "a million stop tokens", hello | {"stop_token_ids": np.ones(2**20, np.int32)}


def _tool(parameters: Options) -> Options:
    return {"type": "function", "function": {"name": "tool", "parameters": parameters}}


def _chain_of_rules(length: int) -> str:
    links = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(length - 2))
    return f'root ::= r0\n{links}r{length - 2} ::= "b"'


class HostileTrial:
    """Sends each hostile request twice at once, beside 16 streams and one client that sends short requests."""

    def __init__(self, connect: Callable[[], Client], memory_mib: Callable[[], float]) -> None:
        self.faults: list[str] = []
        self._connect = connect
        self._memory_mib = memory_mib
        self._probes = count()

    def costs(self) -> Iterator[Cost]:
        with self._connect() as prober, self._streams_running():
            usual = median(self._probe(prober) for _ in range(_USUAL_PROBES))
            for name, options in hostile_requests():
                yield self._cost(name, options, prober, usual)

    def _cost(self, name: str, options: Options, prober: Client, usual: float) -> Cost:
        before, is_over = self._memory_mib(), threading.Event()

        def peak_mib() -> float:
            peak = before
            while not is_over.wait(_SECONDS_BETWEEN_SAMPLES):
                peak = max(peak, self._memory_mib())
            return peak

        with ThreadPoolExecutor(_COPIES + 1) as pool:
            peak, copies = pool.submit(peak_mib), [pool.submit(self._send, name, options) for _ in range(_COPIES)]
            try:
                slowest = self._probe(prober)
                while not all(copy.done() for copy in copies):
                    slowest = max(slowest, self._probe(prober))
            finally:
                is_over.set()
        return Cost(name, max(copy.result() for copy in copies), max(slowest - usual, 0), peak.result() - before)

    def _send(self, name: str, options: Options) -> float:
        with self._connect() as client:
            started = time.monotonic()
            try:
                client.generate(**options, max_tokens=1)
                self.faults.append(f"{name!r} was answered")
            except InvalidRequestError:
                pass
            except RequestError as error:
                self.faults.append(f"{name!r}: {type(error).__name__}: {error}")
            return time.monotonic() - started

    def _probe(self, client: Client) -> float:
        started = time.monotonic()
        client.generate(f"{next(self._probes)} and then", max_tokens=1)
        return time.monotonic() - started

    @contextmanager
    def _streams_running(self) -> Iterator[None]:
        def options(number: int) -> Options:
            return {"prompt": f"Story {number % _ANSWERS}:", "max_tokens": 48 + number % _ANSWERS, "ignore_eos": True}

        def keep_streaming(number: int) -> None:
            while not is_over.is_set():
                try:
                    with client.stream(**options(number)) as stream:
                        if stream.answer().token_ids != alone[number % _ANSWERS]:
                            self.faults.append("a stream beside the hostile requests differs from its solo run")
                except RequestError as error:
                    self.faults.append(f"a stream beside the hostile requests failed: {error}")
                    return

        is_over = threading.Event()
        with self._connect() as client, ThreadPoolExecutor(_STREAMS) as pool:
            alone = [client.generate(**options(number), num_draft_tokens=0).token_ids for number in range(_ANSWERS)]
            streams = pool.map(keep_streaming, range(_STREAMS))
            try:
                yield
            finally:
                is_over.set()
            list(streams)
