"""The experts' CUDA kernel by itself, without OpenAI Triton, which is quick enough for compute-sanitizer."""

import pytest
import torch

import draftline_ops
from draftline.kernels.packing import expand
from tests.support.kernel_inputs import random_linear, random_packed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"),
]

COLUMNS, DEPTH, TOP_K = 80, 704, 3
EIGHTS = [(5, 1, (8, 4, 256, 2)), (256, 8, (8, 8, 256, 2)), (70, 37, (8, 3, 512, 3))]
PACKED = ["fp8", "fp8 by 128", "int4 by 32", "int4 by 128"]
CASES = [(form, *case) for form in ("dense", *PACKED) for case in EIGHTS]
CASES += [(form, 600, 90, (16, 8, 256, 2)) for form in PACKED]


class Mixture:
    """With a shared expert, and logits that often tie. Up to 8 tokens are left for the kernel to route."""

    def __init__(self, routed, tokens, tile, form="dense", dtype=torch.bfloat16):
        draftline_ops.load_cuda_library()
        torch.manual_seed(0)
        self.routed, self.tile, shape = routed, tile, ((routed + 1) * COLUMNS, DEPTH, dtype)
        with torch.device("cuda"):
            self.stack = random_linear(*shape, False) if form == "dense" else random_packed(*shape, form, False)
            self.x = torch.randn(tokens * (TOP_K + 1), DEPTH).to(dtype)
            self.logits = torch.randint(-20, 20, (tokens, routed + 2)).float()
            self.scores = torch.full((tokens, TOP_K + 1), torch.nan)
            ranked = self.logits[:, :routed].argsort(dim=1, descending=True, stable=True)
            self.chosen = torch.cat([ranked[:, :TOP_K], torch.full((tokens, 1), routed)], dim=1).flatten()
            members = (self.chosen != torch.arange(routed + 1)[:, None]).int().argsort(dim=1, stable=True)
        groups = self.chosen.bincount().int(), members[:, :tokens].int().contiguous()
        self.groups = groups if tokens > 8 else (None, None)

    def run(self, x, squares, gains, is_gated, is_gelu):
        out = x.new_full((len(self.chosen), COLUMNS // (1 + is_gated)), torch.nan)
        form = self.stack.packing[:3] if self.stack.packing else (None, 16, 0)
        torch.cuda.synchronize()  # The down product reads the routing early.
        torch.ops.draftline.experts_product(
            self.stack.weight, *form, *self.tile, *self.groups, self.scores, self.logits, None, self.routed, True,
            x, squares, 1e-5, out, gains, is_gated, is_gelu,
        )  # fmt: skip
        return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("form", "routed", "tokens", "tile"), CASES)
def test_experts_give_the_bits_of_plain_products(dtype, form, routed, tokens, tile):
    mixture = Mixture(routed, tokens, tile, form, dtype)
    x, chosen, plain = mixture.x, mixture.chosen, (*expand(mixture.stack)[:3], 64, 64, 64, 1, 1)
    pairs, gains = torch.arange(len(x)), torch.rand(routed + 1).cuda()

    every = x.new_empty(len(x), (routed + 1) * COLUMNS, dtype=torch.float32)
    torch.ops.draftline.wide_linear(x, *plain, None, 0.0, every)
    expected = every.unflatten(1, (routed + 1, -1))[pairs, chosen] * gains[chosen, None]
    assert torch.equal(mixture.run(x, None, gains, False, False), expected.to(dtype))
    if tokens <= 8:
        assert torch.equal(mixture.scores, mixture.logits.gather(1, chosen.view(tokens, -1)))

    squares, every = torch.randint(2**33, 2**34, (tokens,)).cuda(), x.new_empty(tokens, (routed + 1) * COLUMNS // 2)
    for is_gelu in (False, True):
        torch.ops.draftline.wide_gated(x[:tokens], *plain, squares, 1e-5, every, is_gelu)
        expected = every.unflatten(1, (routed + 1, -1))[pairs // (TOP_K + 1), chosen]
        assert torch.equal(mixture.run(x[:tokens], squares, None, True, is_gelu), expected)


@pytest.mark.parametrize(
    ("routed", "tile", "form", "message"),
    [
        (5, (16, 8, 64, 2), "dense", "rows must be 8, or with scales 16"),
        (5, (12, 8, 128, 2), "fp8", "rows must be 8, or with scales 16"),
        (5, (8, 4, 128, 2), "int4 by 32", "depth must be a multiple of 256"),
        (257, (8, 4, 64, 2), "dense", "routed must be in 1..256"),
    ],
)
def test_what_it_cannot_take_is_refused(routed, tile, form, message):
    mixture = Mixture(routed, 1, tile, form)
    with pytest.raises(RuntimeError, match=message):
        mixture.run(mixture.x, None, None, False, False)
