"""Times the same requests with and without speculation, at each level of load."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from draftline.bench import measures
from draftline.bench.datasets import spread
from draftline.bench.http_load import LoadError
from draftline.bench.passes import Keywords, Workload
from draftline.bench.ports import Port
from draftline.errors import SetupError
from draftline_client import Answer, InvalidRequestError, RequestError

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = 32
_BUSY_CPU_SHARE = 0.9
_TOLERATED_DRIFT = 0.1


@dataclass(frozen=True)
class Result:
    clients: int
    drafts: int | str
    requests: int
    first_token_ms: measures.Figures
    per_token_ms: measures.Figures
    """Empty if every answer came in one chunk."""
    tokens_per_second: float
    tokens_per_round: float
    gain: float
    """Its tok/s over that of plain decoding at the same load."""
    changed_answers: int
    """How many differ from plain decoding's."""


def try_lengths(port: Port, lengths: Sequence[int | None]) -> None:
    """So that a wrong address or draft length ends the run at once."""
    for length in lengths:
        try:
            port.generate(prompt="Hello", max_tokens=1, num_draft_tokens=length)
        except InvalidRequestError:
            raise
        except (RequestError, LoadError) as error:
            raise SetupError(
                f"{error}; --url takes the gRPC port as HOST:PORT, or the OpenAI port (serve --port) as http://HOST:PORT"
            ) from error


def rehearse(port: Port, workload: Workload, sampling: Keywords) -> list[Keywords]:
    """Asks everything once, untimed. That finds what the server refuses, and the answers that later turns follow."""
    generate = partial(port.generate, **sampling, num_draft_tokens=0, seed=0)
    requests, refusals = [], []
    for origin, request, outcome in workload.asked(workload.run(generate, "rehearsal")):
        if isinstance(outcome, Answer):
            requests.append(request | sampling)
        elif isinstance(outcome, InvalidRequestError):
            refusals.append(f"{origin}: {outcome}")
        else:
            raise outcome
    if not requests:
        raise SetupError(f"the server refused every request; the first was {refusals[0]}")
    if refusals:
        log.warning("left out %d that the server refused; the first was %s", len(refusals), refusals[0])
    return requests


def time_level(
    port: Port, requests: Sequence[Keywords], clients: int, count: int, lengths: Sequence[int | None]
) -> Iterator[Result]:
    """Plain decoding first, then each draft length; None is the server's choice. Then plain again, to see the noise."""
    chosen, plain = _repeated(requests, count), None
    for length in dict.fromkeys([0, *lengths]):
        # A GPU captures a graph the first time that it meets a batch size and a draft length.
        brief = [each | {"max_tokens": min(each["max_tokens"], _WARM_UP_TOKENS)} for each in chosen[:clients]]
        port.send(_uncached(brief, len(requests), length), clients)
        run = port.send(_uncached(chosen, len(requests), length), clients)
        if run.cpu_share > _BUSY_CPU_SHARE:
            log.warning("at %d clients this process kept a core busy, so the server may be faster", clients)
        replies = run.replies
        plain = plain or replies
        speed, plain_speed = (measures.throughput(each)["tok/s"] for each in (replies, plain))
        if not plain_speed:
            raise SetupError("every answer is empty, so there is nothing to time")
        yield Result(
            clients,
            "auto" if length is None else length,
            count,
            measures.percentiles([measures.first_token_ms(reply) for reply in replies]),
            measures.percentiles(measures.per_token_ms(replies)),
            speed,
            measures.tokens_per_round(replies),
            speed / plain_speed,
            sum(ours.text != theirs.text for ours, theirs in zip(replies, plain, strict=True)),
        )
    again = measures.throughput(port.send(_uncached(chosen, len(requests), 0), clients).replies)["tok/s"]
    if abs(again / plain_speed - 1) > _TOLERATED_DRIFT:
        log.warning(
            "at %d clients, plain decoding timed again has a gain of %.2fx, so the others are as uncertain; "
            "raise --requests, or use a quieter machine",
            clients,
            again / plain_speed,
        )


def _repeated(requests: Sequence[Keywords], count: int) -> list[Keywords]:
    whole, rest = divmod(count, len(requests))
    return [*list(requests) * whole, *spread(requests, rest)]


def _uncached(requests: Sequence[Keywords], lap: int, length: int | None) -> list[Keywords]:
    """Each lap of the file gets a new salt: its requests share prefixes as in real traffic, but meet no earlier
    copy of themselves."""
    salt = secrets.token_hex(8)
    return [
        request | {"num_draft_tokens": length, "seed": number, "cache_salt": f"{salt}-{number // lap}"}
        for number, request in enumerate(requests)
    ]
