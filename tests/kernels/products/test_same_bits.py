"""A row's result must not depend on how many rows there are, and so on which kernel or tile computes it."""

import pytest
import torch

from draftline.kernels.gpu.products import tiles
from draftline.kernels.records import AttentionInputs
from tests.support.kernel_inputs import gpu, layout_of, moved, random_cache, random_linear, random_norm

pytestmark = pytest.mark.gpu

WIDE_TILES = [
    tiles.WideTile(*sizes)
    for sizes in [(128, 256, 64, 2, 1), (128, 144, 64, 1, 1), (96, 48, 128, 1, 2), (40, 64, 256, 2, 1)]
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("width", "inner", "vocab", "bias"), [(64, 128, 102, True), (960, 2560, 20002, False), (192, 4480, 9024, True)]
)
def test_a_layer_gives_a_row_the_same_bits_among_any_number(dtype, width, inner, vocab, bias, monkeypatch):
    torch.manual_seed(0)
    sizes = (10 * 64, width), (width, 6 * 64), (2 * inner, width), (width, inner), (vocab, width)
    qkv, output, gate_up, down, head = moved(tuple(random_linear(*size, dtype, bias) for size in sizes))
    rows, norm = moved((4 * torch.randn(600, width), random_norm(width)))

    def results(count):
        runs = [(1, 100, count)] if count <= 300 else [(1, 100, 300), (2, 0, count - 300)]
        layout, cache = moved((layout_of(runs, 64), random_cache(2, 64, dtype)))
        cache.keys.copy_(first_cache.keys)
        cache.values.copy_(first_cache.values)
        stream = gpu.enter(rows[:count], norm, dtype)
        queries = gpu.project_qkv(stream, AttentionInputs(qkv), layout, cache)
        attended = gpu.attend(queries, cache, layout, 0.1)
        stream = gpu.add_projection(stream, attended, output, norm)
        gated = gpu.gated(stream, gate_up)
        last = gpu.add_projection(stream, gated, down, None)
        logits = gpu.linear(last.values, head, rows.new_empty(count, vocab))
        return queries, attended, stream.residual, stream.squares, gated, logits, gpu.linear(last.values, head)

    first_cache = random_cache(2, 64, dtype)
    with monkeypatch.context() as only_triton:
        only_triton.setattr(tiles, "choose_wide_tile", lambda *_: None)
        expected = results(600)

    def compare(count, label):
        for stage, (few, many) in enumerate(zip(results(count), expected, strict=True)):
            assert torch.equal(few, many[:count]), f"stage {stage} with {count} rows {label}"

    for count in (1, 6, 8, 9, 16, 17, 32, 33, 70, 130, 300, 600):
        compare(count, "")
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    for tile in WIDE_TILES * is_hopper:
        monkeypatch.setattr(tiles, "choose_wide_tile", lambda _, weight, tile=tile: None if len(weight) % 16 else tile)
        for count in (33, 130, 300, 600):
            compare(count, f"in {tile}")
