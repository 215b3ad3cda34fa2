"""Times a layer's four fused products beside cuBLAS's bare ones: `python -m scripts.benchmarks.products`."""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from draftline.models.files.schemes import FP8_AT_LOAD, read_scheme
from scripts.benchmarks.shapes import LARGE, LLAMA_8B, SMALL, SMOLVLM_500M
from scripts.benchmarks.tune_tiles import DEVICE, KERNELS, Layers, microseconds

ROWS = (1, 32, 64, 128, 192, 256, 512, 1152, 2048)
MODELS = {LARGE: (LLAMA_8B, 2), SMALL: (SMOLVLM_500M, 16)}
"""With enough layers that their weights do not stay in L2."""
FORMATS = {"Fused": None, "FP8": FP8_AT_LOAD, "INT4": read_scheme("awq", {"bits": 4, "group_size": 128})}


def fused(layers: Layers, rows: int) -> float:
    """The queries stand in for attention's output."""
    with mock.patch.object(KERNELS, "attend", lambda queries, *_: queries.flatten(1)):
        return _rested(layers.pass_over([rows], 0, with_logits=False)) / len(layers.layers)


def bare(shape: dict[str, Any], count: int, rows: int) -> float:
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    kv = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    sizes = [(hidden + 2 * kv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)] * count
    weights = [0.02 * torch.randn(size, dtype=torch.bfloat16, device=DEVICE) for size in sizes]
    inputs = {depth: torch.randn(rows, depth, dtype=torch.bfloat16, device=DEVICE) for depth in (hidden, inner)}
    return _rested(lambda: [inputs[weight.shape[1]] @ weight.T for weight in weights][-1]) / count


def _rested(forward: Callable[[], torch.Tensor]) -> float:
    """After a pause each time, since a GPU at its power limit changes its clock from one run to the next."""
    times = []
    for _ in range(3):
        time.sleep(0.05)
        times.append(microseconds(forward)[0])
    return statistics.median(times)


def main() -> None:
    print(f"| Model | Rows | cuBLAS, µs | {' | '.join(f'{form}, µs' for form in FORMATS)} |")
    print("|---" * (3 + len(FORMATS)) + "|")
    for name, (shape, count) in MODELS.items():
        models = [Layers(shape, count, scheme) for scheme in FORMATS.values()]
        for rows in ROWS:
            times = bare(shape, count, rows), *(fused(layers, rows) for layers in models)
            print(f"| {name} | {rows:,} | {' | '.join(f'{time:,.1f}' for time in times)} |", flush=True)


if __name__ == "__main__":
    main()
