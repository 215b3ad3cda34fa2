"""Triton compiles for a GPU that is not there, and says how much shared memory the kernel takes."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest

from draftline.kernels.gpu.products.packed_tiles import Problem, packed_tile
from draftline.kernels.gpu.products.tiles import Tile, thin_tile, wide_tiles
from draftline.kernels.packing import WHOLE_ROW

SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}
POINTERS = {"x": "*bf16", "weight": "*bf16", "squares": "*i64", "out": "*bf16"}


def shared_bytes(tile, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from draftline.kernels.gpu.products.projections import _gated

    types = POINTERS | {"count": "i32", "eps": "fp32"}
    constants = {
        "bias": None,
        "addend": None,
        "N": 4096,
        "K": 4096,
        "BM": tile.rows,
        "BN": tile.columns,
        "BK": tile.depth,
    }
    source = triton.compiler.ASTSource(
        _gated,
        {name: types.get(name, "constexpr") for name in _gated.arg_names},
        constants | {"IS_GELU": False, "OVERLAP": capability >= 90},
        {(_gated.arg_names.index(name),): [["tt.divisibility", 16]] for name in POINTERS},
    )
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).metadata.shared


@pytest.mark.slow
def test_a_fitted_tile_has_all_the_stages_that_fit(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as compiler:
        for capability, kib in SHARED_KIB.items():
            tile = Tile(128, 128, 64, warps=8, stages=99).fitted(kib * 1024, capability // 10)
            fitted, larger = compiler.map(shared_bytes, [tile, tile._replace(stages=tile.stages + 1)], [capability] * 2)
            assert fitted <= kib * 1024 < larger


def test_hopper_tiles_fit_shared_memory_for_any_shape():
    choose = random.Random(0).randrange
    for _ in range(200):
        rows, columns, depth = choose(1, 33), 2 * choose(1, 2 ** choose(1, 18)), 64 * choose(1, 2 ** choose(1, 10))
        thin = thin_tile(rows, columns, depth, processors=choose(16, 133))
        lines = 16 * thin.warps + next(count for count in (8, 16, 32) if count >= rows)
        assert 1 <= thin.warps <= 4
        assert thin.stages >= 2
        assert thin.depth % 64 == 0
        assert 2 * lines * thin.depth * thin.stages < SHARED_KIB[90] * 1024
        for wide in wide_tiles(choose(33, 9000)):
            assert wide.rows in range(8, 193, 8)
            assert wide.columns in range(32, 257 if wide.rows <= 128 else 193, 16)
            assert 4 * 2 * (wide.rows + wide.columns) * wide.depth < SHARED_KIB[90] * 1024


def test_packed_tiles_hold_two_stages_for_any_shape():
    choose = random.Random(0).randrange
    for _ in range(200):
        rows, columns, bits = 8 * choose(1, 2 ** choose(1, 11)), 16 * choose(1, 2 ** choose(1, 14)), 4 * choose(1, 3)
        group, may_be_wide = (128, WHOLE_ROW, 32)[choose(3 if bits == 4 else 2)], choose(2)
        problem = Problem(rows, columns, bits, group, choose(2), may_be_wide)
        tile = packed_tile(problem, processors=choose(16, 133))
        codes, scales = 2 * tile.warps * bits * tile.depth, 16 * tile.warps * 4 * max(tile.depth // group, 1)
        assert tile.warps <= 8 or (may_be_wide and group != 32 and tile.rows in range(96, 145, 16))
        assert tile.depth * bits % 1024 == 0
        assert tile.stages >= 2
        assert 2 * (codes + scales + 2 * tile.rows * tile.depth + 1024) < SHARED_KIB[90] * 1024
