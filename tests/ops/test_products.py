"""The CUDA products by themselves, without OpenAI Triton, which is quick enough for compute-sanitizer."""

import pytest
import torch

import draftline_ops
from draftline.kernels.cpu.products.projections import activate
from draftline.kernels.packing import expand
from tests.support.kernel_inputs import FORMATS, moved, random_packed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"),
]

THIN = [(1, (1, 192, 8)), (1, (4, 704, 1)), (7, (3, 64, 2)), (13, (4, 128, 3)), (32, (2, 256, 2))]
WIDE = [
    (300, (128, 256, 64, 2, 1)), (150, (80, 48, 128, 1, 2)), (33, (24, 16, 256, 2, 1)), (70, (64, 144, 64, 1, 1)),
    (300, (192, 192, 64, 2, 1)), (150, (136, 80, 128, 1, 2)),
]  # fmt: skip
PACKED = [
    (1, (8, 1, 256, 2)), (1, (8, 3, 1024, 2)), (7, (8, 2, 512, 4)), (13, (16, 2, 256, 3)), (21, (16, 7, 256, 2)),
    (32, (32, 4, 256, 16)), (29, (32, 2, 256, 4)), (70, (64, 5, 256, 2)), (300, (128, 8, 256, 2)),
]  # fmt: skip
WIDE_PACKED = [(300, (144, 16, 256, 2)), (70, (96, 16, 256, 2)), (290, (112, 16, 256, 2))]
KINDS = {"thin": THIN, "wide": WIDE, "packed": PACKED + WIDE_PACKED}
CASES = [(kind, *case) for kind, cases in KINDS.items() for case in cases]
COLUMNS, DEPTH, HEAD = 352, 704, 32


class Product:
    def __init__(self, kind, rows, tile, columns=COLUMNS, has_bias=True, has_addend=False):
        draftline_ops.load_cuda_library()
        torch.manual_seed(0)
        self.kind, self.rows, self.tile = kind, rows, tile
        x, packed = torch.randn(rows, DEPTH).bfloat16(), random_packed(columns, DEPTH, torch.bfloat16, "int4 by 128")
        weight, bias, addend = expand(packed).weight, packed.bias * has_bias, torch.randn(rows, columns) * has_addend
        self.sums = x.float() @ weight.float().T + bias + addend
        terms = bias if has_bias else None, addend if has_addend else None
        operands = (packed.weight, *terms, *packed.packing[:3]) if kind == "packed" else (weight, *terms)
        self.operands = moved((x, *operands))

    def run(self, epilogue, *arguments):
        getattr(torch.ops.draftline, f"{self.kind}_{epilogue}")(*self.operands, *self.tile, *arguments)


def unwritten(*shape, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype).cuda()


def assert_close(actual, expected):
    tolerance = 1e-4 if actual.dtype == torch.float32 else 1e-2
    torch.testing.assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_linear_over_more_tiles_than_processors(case):
    product = Product(*case, columns=9008)
    out = unwritten(*product.sums.shape, dtype=torch.float32)
    product.run("linear", None, 0.0, out)
    assert_close(out, product.sums)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", [form for form in FORMATS if form != "fp8 by 64"])
@pytest.mark.parametrize(("columns", "depth"), [(48, 64), (4400, 704), (352, 2304)])
def test_packed_weights_give_the_bits_of_their_expansion(dtype, form, columns, depth):
    draftline_ops.load_cuda_library()
    torch.manual_seed(0)
    layer = random_packed(columns, depth, dtype, form)
    layer, dense, x = moved((layer, expand(layer), torch.randn(300, depth).to(dtype)))
    expected = unwritten(300, columns, dtype=torch.float32)
    torch.ops.draftline.wide_linear(x, *dense[:3], 64, 64, 64, 1, 1, None, 0.0, expected)
    wide = [(300, (rows, 16, 1024 // layer.bits, 3)) for rows in range(96, 145, 16) if layer.packing.group != 32]
    for rows, tile in PACKED + wide:
        out = unwritten(rows, columns, dtype=torch.float32)
        torch.ops.draftline.packed_linear(x[:rows], *layer[:3], *layer.packing[:3], *tile, None, 0.0, out)
        assert torch.equal(out, expected[:rows]), f"with {rows} rows in {tile}"


@pytest.mark.parametrize(("has_bias", "is_gelu"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("has_addend", [False, True])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gated(case, has_bias, is_gelu, has_addend):
    product = Product(*case, has_bias=has_bias, has_addend=has_addend)
    out = unwritten(product.rows, COLUMNS // 2)
    product.run("gated", None, 0.0, out, is_gelu)
    assert_close(out, activate(product.sums, is_gelu))


@pytest.mark.parametrize("has_addend", [False, True])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_add_projection(case, has_addend):
    product = Product(*case, has_addend=has_addend)
    old, gain = torch.randn_like(product.sums), torch.randn(COLUMNS)
    residual, values = unwritten(*old.shape, dtype=torch.float32), unwritten(*old.shape)
    squares, zeros = (torch.full((product.rows,), start).cuda() for start in (0, 1))
    product.run("add_projection", old.cuda(), gain.cuda(), residual, values, squares, zeros)
    expected = old + product.sums
    assert_close(residual, expected)
    assert_close(values, expected * gain)
    assert_close(squares.cpu() / 2**24, expected.square().sum(1))
    assert not zeros.cpu().any()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_project_qkv(case):
    product, blocks = Product(*case), 20
    positions, table = torch.arange(product.rows).int(), 1 + torch.randperm(blocks).int()[None]
    turns = torch.polar(torch.ones(product.rows, HEAD // 2), 6 * torch.rand(product.rows, HEAD // 2))
    layout = 0 * positions, positions, positions, torch.view_as_real(turns).flatten(1), table
    queries, keys, values = unwritten(product.rows, 7, HEAD), *(unwritten(16 * (blocks + 1), 2, HEAD) for _ in "kv")
    product.run(
        "project_qkv", None, 0.0, *(part.cuda() for part in layout), blocks, queries, keys, values, 2 * HEAD, HEAD
    )
    heads = product.sums.view(product.rows, -1, HEAD)
    turned = torch.view_as_real(torch.view_as_complex(heads.unflatten(2, (-1, 2))) * turns[:, None]).flatten(2)
    cells = table[0, positions // 16] * 16 + positions % 16
    assert_close(queries, turned[:, :7])
    assert_close(keys.cpu()[cells], turned[:, 7:9])
    assert_close(values.cpu()[cells], heads[:, 9:])


@pytest.mark.parametrize(
    ("case", "columns", "message"),
    [
        (("wide", 40, (60, 64, 64, 1, 1)), COLUMNS, "multiples of 8, 16 and 64"),
        (("wide", 40, (64, 272, 64, 1, 1)), COLUMNS, "columns must be in 16..256"),
        (("wide", 40, (64, 64, 64, 2, 2)), COLUMNS, "across must be in 1..1"),
        (("wide", 40, (128, 256, 512, 1, 1)), COLUMNS, "does not fit in shared memory"),
        (("wide", 40, (64, 64, 64, 1, 1)), COLUMNS + 2, "multiple of 16, got 354"),
        (("packed", 3, (24, 4, 256, 2)), COLUMNS, "rows must be a power of two"),
        (("packed", 3, (8, 4, 128, 2)), COLUMNS, "depth must be a multiple of 256"),
        (("packed", 3, (128, 8, 512, 2)), COLUMNS, "two stages of the product do not fit"),
        (("packed", 3, (72, 16, 256, 2)), COLUMNS, "rows must be a multiple of 16"),
        (("packed", 3, (160, 16, 256, 2)), COLUMNS, "rows must be in 96..144"),
        (("thin", 33, (1, 64, 2)), COLUMNS, "rows of x must be in 1..32"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused(case, columns, message):
    product = Product(*case, columns)
    with pytest.raises(RuntimeError, match=message):
        product.run("linear", None, 0.0, unwritten(*product.sums.shape))
