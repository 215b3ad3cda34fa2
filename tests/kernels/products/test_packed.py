"""A packed weight gives the bits of its expansion, in every kernel and for any number of rows."""

import pytest
import torch

from draftline.kernels.gpu.products import packed_tiles
from draftline.kernels.gpu.products.packed import expanded
from draftline.kernels.packing import FP8_SCALE_GAIN, expand, pack, packed_bytes
from draftline.kernels.records import AttentionInputs
from tests.support.kernel_inputs import (
    FORMATS,
    gpu,
    layout_of,
    moved,
    random_cache,
    random_codes,
    random_norm,
    random_packed,
)


@pytest.mark.parametrize("form", FORMATS)
def test_a_weight_is_its_value_times_its_scale_rounded_once(dtype, form):
    matrix = random_codes(34, 296, form)
    layer, gain = pack(matrix, dtype), FP8_SCALE_GAIN if matrix.bits == 8 else 1
    expected = matrix._replace(scales=(matrix.scales * gain).to(dtype).float() / gain).expanded().to(dtype)
    assert torch.equal(expand(layer).weight, expected)
    assert torch.equal(expanded(moved(layer)).weight.cpu(), expected)
    assert layer.weight.nbytes + layer.packing.scales.nbytes == packed_bytes(34, 296, *FORMATS[form], dtype)


def through_every_epilogue(rows, norm, layer, cache):
    """The layer is square, and four heads wide."""
    (count, width), dtype = rows.shape, cache.keys.dtype
    runs = [(slot, 0, min(300, count - start)) for slot, start in enumerate(range(0, count, 300))]
    if layer.addend is not None:
        layer = layer._replace(addend=layer.addend[:count])
    stream = gpu.enter(rows, norm, dtype)
    queries = gpu.project_qkv(stream, AttentionInputs(layer), moved(layout_of(runs, width // 4)), cache)
    plain, gated = gpu.project(stream, layer), gpu.gated(stream, layer)
    added = gpu.add_projection(stream, plain, layer, norm)
    return queries, plain, gated, added.residual, added.values, added.squares


@pytest.mark.parametrize("form", ["fp8", "int4 by 32"])
def test_the_fused_products(dtype, form):
    layer = random_packed(40, 40, dtype, form)
    rows, norm, cache = moved((torch.randn(3, 40), random_norm(40), random_cache(1, 10, dtype)))
    results = (through_every_epilogue(rows, norm, moved(each), cache) for each in (layer, expand(layer)))
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("form", "has_addend"), [("fp8", False), ("fp8 by 128", True), ("int4 by 32", False)])
@pytest.mark.parametrize("only_triton", [False, True])
def test_a_row_has_the_same_bits_among_any_number(dtype, form, has_addend, only_triton, monkeypatch):
    torch.manual_seed(0)
    layer = random_packed(704, 704, dtype, form)._replace(addend=torch.randn(700, 704) if has_addend else None)
    layer, dense, cache = moved((layer, expand(layer), random_cache(1, 176, dtype)))
    rows, norm = moved((4 * torch.randn(700, 704), random_norm(704)))
    expected = through_every_epilogue(rows, norm, dense, cache)
    if only_triton:
        monkeypatch.setattr(packed_tiles, "choose_cuda_tile", lambda *_: None)
    for count in (1, 6, 9, 16, 17, 32, 33, 70, 130, 300, 700):
        for each in (layer, dense) if has_addend and not only_triton else (layer,):
            for stage, few in enumerate(through_every_epilogue(rows[:count], norm, each, cache)):
                assert torch.equal(few, expected[stage][:count]), f"stage {stage} with {count} rows in {each.bits} bits"


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["fp8", "int4 by 128"])
def test_a_large_layer_has_the_same_bits_in_tiles_of_every_kind(form):
    """Only so large a product takes wide and tall tiles."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer, rows, norm = random_packed(4096, 4096, torch.bfloat16, form), torch.randn(1152, 4096), random_norm(4096)

    def results(count, each):
        stream = gpu.enter(rows[:count], norm, torch.bfloat16)
        plain = gpu.project(stream, each)
        added = gpu.add_projection(stream, plain, each, norm)
        return plain, added.residual, added.values, added.squares, gpu.gated(added, each)

    expected = results(1152, expand(layer))
    for count in (1, 6, 16, 32, 700, 1024, 1152):
        for stage, few in enumerate(results(count, layer)):
            assert torch.equal(few, expected[stage][:count]), f"stage {stage} with {count} rows"
