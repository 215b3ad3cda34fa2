"""How speed is measured, the same way for every engine."""

import io
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

PROMPT_TOKENS = 512
PHOTO_QUESTION = "Describe this picture in detail."
QUESTIONS = (PHOTO_QUESTION, "What is going on here? Explain what you see.", "Write a paragraph about this image.")
REPEATS = 3

Figures = dict[str, float]
Generate = Callable[[list[list[int]], int], object]
"""Generates exactly that many greedy tokens after each prompt, all at once."""

_random = random.Random(0)


def fresh_prompts(count: int, length: int = PROMPT_TOKENS) -> list[list[int]]:
    """Never the same twice, so no cache can help."""
    return [_random.choices(range(100, 40000), k=length) for _ in range(count)]


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_decoding(generate: Generate, batch: int, tokens: int) -> tuple[float, float]:
    """Tokens per second after the first, and milliseconds until every prompt has its first; medians."""
    generate(fresh_prompts(batch), 9)
    first, whole = (
        statistics.median(seconds(generate, fresh_prompts(batch), count) for _ in range(REPEATS))
        for count in (1, tokens + 1)
    )
    return batch * tokens / (whole - first), 1000 * first


def decoding_figures(generate: Generate, batches: list[int], tokens: int) -> Figures:
    figures: Figures = {}
    for batch in batches:
        speed, first_token = time_decoding(generate, batch, tokens)
        figures |= {f"batch {batch}, tok/s": speed, f"batch {batch}, first token, ms": first_token}
    return figures


def photos(folder: Path, count: int) -> list[bytes]:
    """JPEG files of 640x480, spread evenly over the folder."""
    paths = sorted(folder.iterdir())
    chosen = paths[:: max(len(paths) // count, 1)][:count]
    return [stamped_jpeg(Image.open(path).convert("RGB").resize((640, 480)), _random) for path in chosen]


def stamped_jpeg(picture: Image.Image, source: random.Random) -> bytes:
    """With noise in a corner, so that no cache has seen it."""
    picture = picture.convert("RGB")
    picture.paste(Image.frombytes("RGB", (4, 4), source.randbytes(48)))
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def photo_figures(first_token: Callable[[bytes], object], folder: Path) -> Figures:
    warm_up, *timed = photos(folder, 6)
    first_token(warm_up)
    return {"photo, first token, ms": 1000 * statistics.median(seconds(first_token, photo) for photo in timed)}
