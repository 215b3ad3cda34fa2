"""Rewrites the table of matrix tiles: `python -m scripts.benchmarks.tune_tiles`, on an idle GPU.

Each projection's candidates are timed inside a graph of whole layers, since a kernel's best tile depends
on how it overlaps its neighbours. Every candidate must give the same bits.
"""

import json
import multiprocessing
from functools import cache
from itertools import product
from typing import Any
from unittest import mock

import torch

from draftline.kernels.gpu.products import tiles
from draftline.kernels.gpu.products.tiles import Tile
from scripts.benchmarks.kernels.passes import Layers
from scripts.benchmarks.kernels.timer import Work, microseconds
from scripts.benchmarks.shapes import LLAMA_8B, SMOLVLM_500M

MODELS = {"small": (SMOLVLM_500M, 8), "large": (LLAMA_8B, 2)}
"""With enough layers that their weights do not stay in L2."""
_NARROW = [(16, 128, 2, 8), (16, 256, 2, 5), (16, 256, 4, 5), (16, 512, 4, 3), (32, 128, 4, 6), (32, 256, 4, 4)]
_WIDE = [(32, 512, 4, 3), (64, 64, 4, 6), (64, 128, 4, 4), (64, 128, 4, 6), (64, 256, 4, 4), (128, 64, 4, 4)]
_MIDDLE = [(32, 32, 128, 4, 5), (32, 32, 256, 4, 4), (32, 64, 128, 4, 4), (64, 16, 256, 4, 4), (64, 32, 128, 4, 5)]
_MIDDLE += [(64, 32, 256, 4, 4), (64, 64, 64, 4, 6), (64, 64, 128, 4, 4), (64, 128, 64, 4, 4)]
_LARGE = [(128, 32, 128, 8, 5), (128, 64, 64, 4, 4), (128, 64, 128, 8, 4), (128, 128, 64, 8, 3), (128, 128, 64, 8, 5)]
_LARGE += [(128, 256, 64, 8, 4), (256, 128, 64, 8, 4)]


def candidates(rows: int) -> list[Tile]:
    if rows <= 32:
        return [Tile(rows, *rest) for rest in _NARROW + _WIDE] + [
            Tile(16, *rest) for rest in _NARROW[1::2] if rows > 16
        ]
    pool = [*((16, *rest) for rest in _NARROW[1::2]), *_MIDDLE, *_LARGE]
    return [Tile(*tile) for tile in pool if rows // 16 <= tile[0] <= rows and tile[0] * tile[1] >= 2 * rows]


def _pass_for(layers: Layers, rows: int) -> Work:
    runs, start = {16: ([6], 640), 32: ([1] * 32, 640)}.get(rows, ([rows], 0))
    return layers.pass_over(runs, start, with_logits=rows <= 512)


def tune(layers: Layers, rows: int) -> dict[str, Tile]:
    forward, chosen, current = _pass_for(layers, rows), dict[str, Tile](), tiles.choose_tile

    def choose(count: int, weight: torch.Tensor) -> Tile:
        return chosen.setdefault("x".join(map(str, weight.shape)), current(count, weight))

    with mock.patch.object(tiles, "choose_tile", choose):
        before, expected = microseconds(forward)
        for name in chosen:
            times = {}
            for chosen[name] in candidates(rows):
                times[chosen[name]], result = microseconds(forward)
                if not torch.equal(result, expected):
                    raise RuntimeError(f"{chosen[name]} changes the bits of {rows} rows of {name}")
            chosen[name] = min(times, key=times.__getitem__)
        print(f"{rows} rows: {before:.0f} us -> {microseconds(forward)[0]:.0f} us", flush=True)
    return chosen


def _without_cuda_kernels() -> Any:
    """The table also serves GPUs that lack them."""
    return mock.patch.multiple(tiles, choose_thin_tile=lambda *_: None, choose_wide_tile=lambda *_: None)


@cache
def _one_layer(model: str) -> Layers:
    return Layers(MODELS[model][0], 1)


def _compile(model: str, tile: Tile) -> None:
    with mock.patch.object(tiles, "choose_tile", lambda *_: tile), _without_cuda_kernels():
        _pass_for(_one_layer(model), 16)()


def compile_candidates() -> None:
    every_tile = {tile for rows in tiles.ROW_CLASSES for tile in candidates(rows)}
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 8)) as pool:
        pool.starmap(_compile, product(MODELS, every_tile), chunksize=1)


def write_table() -> None:
    table: dict[str, dict[int, Tile]] = {}
    for shape, count in MODELS.values():
        layers = Layers(shape, count)
        for rows in tiles.ROW_CLASSES:
            for name, tile in tune(layers, rows).items():
                table.setdefault(name, {})[rows] = tile
    lines = [
        f'  "{name}": {json.dumps({2048: by_rows[512]} | by_rows, sort_keys=True)}' for name, by_rows in table.items()
    ]
    tiles.TUNED_TILES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    compile_candidates()
    with _without_cuda_kernels():
        write_table()
