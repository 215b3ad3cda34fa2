"""Times a Draftline server from its gRPC client, streaming."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from draftline_client import Answer, Client
from scripts.benchmarks import method
from scripts.benchmarks.method import QUESTIONS, Figures, fresh_prompts, seconds

DRAFT_LENGTHS = {"plain": 0, "5 drafts": 5, "automatic": None}
_UNDER_LOAD = "plain", "automatic"


class GrpcCases:
    def __init__(self, client: Client) -> None:
        self._client, self._threads = client, ThreadPoolExecutor(320)

    def plain(self, batches: list[int], tokens: int) -> Figures:
        return method.decoding_figures(self._generate, batches, tokens)

    def round_cost(self) -> Figures:
        """What a round takes is the same whether its drafts pass or not, so random weights can show it."""

        def one_run() -> float:
            answer, _, elapsed = self._after_first_chunk(**_fixed(129, 5), input_ids=fresh_prompts(1)[0])
            return 1000 * elapsed / answer.rounds

        one_run()
        return {"round with 5 drafts, ms": _median(one_run)}

    def embeddings_and_cache(self) -> Figures:
        width = self._client.status()["hidden_size"]

        def embeddings_speed() -> float:
            rows = np.random.default_rng().normal(0, 0.02, (method.PROMPT_TOKENS, width)).astype(np.float16)
            _, tokens, elapsed = self._after_first_chunk(**_fixed(129), input_embeds=rows)
            return tokens / elapsed

        prompts = [fresh_prompts(1, 2000) for _ in range(method.REPEATS)]
        cold, again = zip(*([seconds(self._generate, prompt, 1) for _ in range(2)] for prompt in prompts), strict=True)
        return {
            "batch 1 from embeddings, tok/s": _median(embeddings_speed),
            "2,000 tokens, first token, ms": 1000 * statistics.median(cold),
            "2,000 tokens again, first token, ms": 1000 * statistics.median(again),
        }

    def photo(self, images: Path) -> Figures:
        def first_token(photo: bytes) -> None:
            self._client.stream(method.PHOTO_QUESTION, images=[photo], **_fixed(1)).answer()

        return method.photo_figures(first_token, images)

    def speculation(self, images: Path, count: int, max_tokens: int) -> Figures:
        """Greedy answers about real pictures, one at a time, each at every draft length in turn."""
        totals = {name: np.zeros(4) for name in DRAFT_LENGTHS}
        asked = _picture_requests(images, count, max_tokens)
        for length in DRAFT_LENGTHS.values():
            self._after_first_chunk(**asked[0] | _fixed(8, length))
        for request in asked:
            answers = []
            for name, length in DRAFT_LENGTHS.items():
                answer, tokens, elapsed = self._after_first_chunk(**request, num_draft_tokens=length)
                totals[name] += tokens, elapsed, len(answer.token_ids) - 1, answer.rounds
                answers.append(answer.token_ids)
            if any(ids != answers[0] for ids in answers):
                raise RuntimeError(f"speculation changed the answer about {request['images'][0]}")
        figures = {f"pictures, {name}, tok/s": tokens / elapsed for name, (tokens, elapsed, *_) in totals.items()}
        drafted = ("5 drafts", "automatic")
        return figures | {f"pictures, {name}, tokens per round": totals[name][2] / totals[name][3] for name in drafted}

    def speculation_under_load(self, images: Path, short: int, long: int) -> Figures:
        """The pictures reach the engine one by one, so the difference of two answer lengths is what shows decoding."""
        run = partial(self._ask_about_32_pictures, images)
        for name in _UNDER_LOAD:
            run(name, short)
        runs = list(product((short, long), _UNDER_LOAD))
        times = np.median([[seconds(run, name, tokens) for tokens, name in runs] for _ in range(method.REPEATS)], 0)
        speeds = 32 * (long - short) / (times[2:] - times[:2])
        return _speeds_under_load(speeds)

    def speculation_under_load_in_pairs(self, images: Path, tokens: int, pairs: int) -> Figures:
        """For a CPU, whose speed can drift by more than drafts change it: many short runs, each beside its twin."""
        run = partial(self._ask_about_32_pictures, images)
        for name in _UNDER_LOAD:
            run(name, 1)
        times = np.zeros((pairs, 2))
        for pair in range(pairs):
            for column in (pair % 2, 1 - pair % 2):
                times[pair, column] = seconds(run, _UNDER_LOAD[column], tokens)
        error = np.std(times[:, 0] / times[:, 1], ddof=1) / np.sqrt(pairs)
        return _speeds_under_load(32 * tokens / times.mean(axis=0)) | {"their ratio's standard error": float(error)}

    def scaling(self, used_gib: Callable[[], float]) -> Figures:
        """Ten times the prompt, and ten times the requests."""
        figures = {"GPU memory before scaling up, GiB": used_gib()}
        long_prompt = lambda: seconds(self._generate, fresh_prompts(1, 5120), 1)  # noqa: E731
        figures["5,120 tokens, first token, ms"] = 1000 * _median(long_prompt)
        for count in (32, 320):
            figures[f"{count} requests of 512 + 128 tokens, s"] = seconds(self._generate, fresh_prompts(count), 128)
        return figures | {"GPU memory after scaling up, GiB": used_gib()}

    def _ask_about_32_pictures(self, images: Path, name: str, tokens: int) -> None:
        asked = [request | _fixed(tokens, DRAFT_LENGTHS[name]) for request in _picture_requests(images, 32, tokens)]
        list(self._threads.map(lambda request: self._client.stream(**request).answer(), asked))

    def _generate(self, prompts: list[list[int]], tokens: int) -> None:
        def ask(ids: list[int]) -> int:
            return len(self._client.stream(input_ids=ids, **_fixed(tokens)).answer().token_ids)

        if set(self._threads.map(ask, prompts)) != {tokens}:
            raise RuntimeError(f"an answer did not have {tokens} tokens")

    def _after_first_chunk(self, **options: Any) -> tuple[Answer, int, float]:
        """The answer, then the tokens and seconds from its first chunk to its last."""
        stream = self._client.stream(**options)
        first = next(stream)
        start = time.perf_counter()
        answer = stream.answer()
        return answer, len(answer.token_ids) - len(first.token_ids), time.perf_counter() - start


def _fixed(tokens: int, draft_length: int | None = 0) -> dict[str, Any]:
    return {"max_tokens": tokens, "ignore_eos": True, "num_draft_tokens": draft_length}


def _speeds_under_load(speeds: np.ndarray) -> Figures:
    return {f"32 pictures at once, {name}, tok/s": float(s) for name, s in zip(_UNDER_LOAD, speeds, strict=True)}


def _picture_requests(folder: Path, count: int, max_tokens: int) -> list[dict[str, Any]]:
    paths = sorted(folder.iterdir())
    chosen = [paths[place * len(paths) // count] for place in range(count)]
    return [
        {"prompt": QUESTIONS[place % len(QUESTIONS)], "images": [path], "max_tokens": max_tokens}
        for place, path in enumerate(chosen)
    ]


def _median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(method.REPEATS))
