"""Times a layer's four fused products beside cuBLAS's bare ones: `python -m scripts.benchmarks.products`."""

from typing import Any
from unittest import mock

import torch

from draftline.models.files.schemes import FP8_AT_LOAD, read_scheme
from scripts.benchmarks.kernels.passes import Layers
from scripts.benchmarks.kernels.timer import GPU, rested_microseconds
from scripts.benchmarks.report import markdown
from scripts.benchmarks.shapes import LARGE, LLAMA_8B, SMALL, SMOLVLM_500M

ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1152, 2048)
MODELS = {LARGE: (LLAMA_8B, 2), SMALL: (SMOLVLM_500M, 16)}
"""With enough layers that their weights do not stay in L2."""
FORMATS = {"bfloat16": None, "FP8": FP8_AT_LOAD, "INT4": read_scheme("awq", {"bits": 4, "group_size": 128})}


def fused(layers: Layers, rows: int) -> float:
    """The queries stand in for attention's output."""
    with mock.patch.object(layers.kernels, "attend", lambda queries, *_: queries.flatten(1)):
        return rested_microseconds(layers.pass_over([rows], 0, with_logits=False)) / len(layers.layers)


def bare(shape: dict[str, Any], count: int, rows: int) -> float:
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    kv = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    sizes = [(hidden + 2 * kv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)] * count
    weights = [0.02 * torch.randn(size, dtype=torch.bfloat16, device=GPU) for size in sizes]
    inputs = {depth: torch.randn(rows, depth, dtype=torch.bfloat16, device=GPU) for depth in (hidden, inner)}
    return rested_microseconds(lambda: [inputs[weight.shape[1]] @ weight.T for weight in weights][-1]) / count


def table(shape: dict[str, Any], count: int) -> str:
    lines = [["cuBLAS", *(bare(shape, count, rows) for rows in ROWS)]]
    for name, scheme in FORMATS.items():
        layers = Layers(shape, count, scheme)
        lines.append([name, *(fused(layers, rows) for rows in ROWS)])
    return markdown(["Rows", *(f"{rows:,}" for rows in ROWS)], lines)


if __name__ == "__main__":
    for model, sizes in MODELS.items():
        print(f"{model}, in µs:\n\n{table(*sizes)}\n", flush=True)
