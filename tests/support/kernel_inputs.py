"""Random arguments for the kernels, made on the CPU."""

import torch

from draftline.kernels import Kernels
from draftline.kernels.packing import WHOLE_ROW, Codes, pack
from draftline.kernels.records import PAGE, LayerCache, Layout, Linear, Nodes, Norm, Rows, Runs
from draftline.rounds.index import nodes_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
cpu, gpu = Kernels(on_gpu=False), Kernels(on_gpu=True)


def moved(value):
    """A copy for the Triton kernels."""
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE, copy=True)
    if isinstance(value, Runs):
        return Runs(value.lengths, DEVICE)
    if isinstance(value, tuple):
        parts = [moved(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def assert_close(actual, expected, dtype):
    tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    actual, expected = actual.cpu().float(), expected.float()
    assert (actual - expected).norm() <= tolerance * expected.norm()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def trees_by_slot(parents):
    """The trees must have one size and one depth."""
    trees = [nodes_of(own, torch.device("cpu")) for own in parents]
    return Nodes(torch.cat([t.depths for t in trees]), torch.cat([t.ancestors for t in trees]), len(trees[0].depths))


def random_linear(outputs, inputs, dtype, bias=True):
    return Linear((torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs) if bias else None)


FORMATS = {
    "fp8": (8, WHOLE_ROW, False),
    "fp8 by 128": (8, 128, False),
    "fp8 by 64": (8, 64, False),
    "int4": (4, WHOLE_ROW, True),
    "int4 by 128": (4, 128, False),
    "int4 by 32": (4, 32, True),
}


def random_codes(outputs, inputs, form):
    """Every code but FP8's two NaNs, with unequal scales and zero points."""
    bits, group, has_zeros = FORMATS[form]
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    codes[codes % 128 == 127] = 0
    scales = (0.5 + torch.rand(outputs, -(-inputs // group))) / inputs**0.5 / (100 if bits == 8 else 5)
    return Codes(codes, bits, scales, group, torch.randint(16, scales.shape, dtype=torch.uint8) if has_zeros else None)


def random_packed(outputs, inputs, dtype, form, bias=True):
    return pack(random_codes(outputs, inputs, form), dtype, torch.randn(outputs) if bias else None)


def random_norm(width):
    return Norm(1 + 0.2 * torch.randn(width), 1e-5)


def random_cache(kv_heads, head_size, dtype, blocks=130):
    keys, values = torch.randn(2, blocks * PAGE, kv_heads, head_size).to(dtype)
    return LayerCache(keys, values, torch.full((2**20,), torch.nan))


def layout_of(runs, head_size, blocks=130):
    """`runs` are (slot, first position, rows), over four slots whose blocks are shuffled."""
    slots = ints([slot for slot, _, count in runs for _ in range(count)])
    positions = ints([first + row for _, first, count in runs for row in range(count)])
    generator = torch.Generator().manual_seed(1)
    table = (1 + torch.randperm(blocks - 2, generator=generator)).view(4, -1).int()
    angles = torch.rand(600, head_size // 2, generator=generator) * 6
    rope = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    rows = Rows(slots, positions, positions.clamp(min=0), slots)
    return Layout(rows, Runs([count for *_, count in runs], torch.device("cpu")), rope, table)
