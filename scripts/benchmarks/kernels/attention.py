"""Times one layer's attention: `python -m scripts.benchmarks.kernels.attention`.

A graph attends in several layers, each with a cache of its own. It leaves out the plan, which a pass makes only once.
"""

from typing import NamedTuple

import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import PAGE
from draftline.models.cache import CacheShape
from scripts.benchmarks.kernels.passes import layout_of, random_cache
from scripts.benchmarks.kernels.timer import GPU, rested_microseconds
from scripts.benchmarks.report import markdown

CHUNK = 2048
CACHE_BYTES = 2**29
"""Of all a graph's layers in 16 bits, so that none stays in L2."""


class Case(NamedTuple):
    """By default with the heads of the 8B shape."""

    runs: list[int]
    cached: int
    heads: int = 32
    layer: CacheShape = CacheShape(1, 8, 128, torch.bfloat16)


CASES = {
    "A chunk of 2,048 tokens after 8,000": Case([CHUNK], 8000),
    "The same after 28,000": Case([CHUNK], 28_000),
    "One token after 600": Case([1], 600),
    "One token after 30,000": Case([1], 30_000),
    "One token and 5 drafts after 30,000": Case([6], 30_000),
    "One token after 120,000": Case([1], 120_000),
    "One token and 5 drafts after 120,000": Case([6], 120_000),
    "8 sequences of 30,000": Case([1] * 8, 30_000),
    "128 sequences of 640": Case([1] * 128, 640),
    "Qwen3.5-9B's heads of 256, one token after 30,000": Case([1], 30_000, 16, CacheShape(1, 4, 256, torch.bfloat16)),
    "GLM-4.7-Flash's MLA, one token after 30,000": Case(
        [1], 30_000, 20, CacheShape(1, 1, 576, torch.bfloat16, latent_size=512)
    ),
}


def layer_microseconds(case: Case, is_fp8: bool, device: torch.device) -> float:
    layout = layout_of(case.runs, case.cached, rope=torch.empty(0, device=device))._replace(memo={})
    blocks, size, attend = layout.block_table.numel(), case.layer.head_size, kernels_for(device).attend
    count = -(-CACHE_BYTES // (blocks * case.layer.block_bytes))
    layers = random_cache(case.layer._replace(layers=count, is_fp8=is_fp8), blocks, device).layers
    queries = torch.randn(sum(case.runs), case.heads, size, dtype=case.layer.dtype, device=device)

    def work() -> torch.Tensor:
        for layer in layers:
            attended = attend(queries, layer, layout, size**-0.5)
        return attended

    return rested_microseconds(work) / count


def rate(case: Case, is_fp8: bool, microseconds: float) -> str:
    """Arithmetic bounds a chunk, and memory bounds decoding."""
    layer = case.layer._replace(is_fp8=is_fp8)
    if case.runs == [CHUNK]:
        scores = case.heads * CHUNK * (case.cached + (CHUNK + 1) / 2)
        return f"{4 * layer.head_size * scores / microseconds / 1e6:.0f} TFLOP/s"
    positions = sum(case.cached + length for length in case.runs)
    return f"{positions * layer.block_bytes / PAGE / microseconds / 1e6:.2f} TB/s"


def table(cases: dict[str, Case], device: torch.device) -> str:
    def cells(case: Case, is_fp8: bool) -> tuple[float | None, str | None]:
        if is_fp8 and case.layer.latent_size:
            return None, None
        microseconds = layer_microseconds(case, is_fp8, device)
        return microseconds, rate(case, is_fp8, microseconds)

    rows = [[name, *cells(case, False), *cells(case, True)] for name, case in cases.items()]
    return markdown(["Work", "bfloat16, µs", "Rate", "FP8 cache, µs", "Rate"], rows)


if __name__ == "__main__":
    print(table(CASES, GPU))
