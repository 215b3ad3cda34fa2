import pytest
import torch

from draftline.kernels.gpu.mixtures.routing import route
from draftline.kernels.records import Experts, SigmoidRouting
from tests.support.kernel_inputs import DEVICE, assert_close, cpu, gpu, moved, random_linear, random_norm, random_packed


def random_experts(count, top_k, width, inner, dtype, kind):
    has_shared, groups = kind not in ("plain", "over all"), 1 if "ungrouped" in kind else 8 if count > 6 else 3
    in_all = count + has_shared
    sizes = (count + 2 * (kind == "shared"), width), (in_all * 2 * inner, width), (in_all * width, inner)
    best_groups = max(groups * 2 // 3, 1)
    sigmoid = SigmoidRouting(torch.randn(count) / 4, groups, best_groups, 1.8) if "sigmoid" in kind else None
    layers = [random_linear(*size, dtype, bias=False) for size in sizes]
    return Experts(*layers, top_k, kind != "over all", count, has_shared, sigmoid)


@pytest.mark.parametrize(("count", "kind"), [(1, "plain"), (5, "over all"), (40, "shared"), (9, "sigmoid")])
def test_experts_against_the_reference(dtype, count, kind):
    def twice(kernels, rows, norm, experts, next_norm):
        stream = kernels.add_experts(kernels.enter(rows, norm, dtype), experts, next_norm)
        return kernels.add_experts(stream, experts, None).residual - rows

    experts = random_experts(6, 2, 40, 24, dtype, kind)
    arguments = torch.randn(count, 40), random_norm(40), experts, random_norm(40)
    actual, expected = twice(gpu, *moved(arguments)).cpu(), twice(cpu, *arguments)
    # In 16 bits a near-tie may pick another expert for a row.
    kept = (actual - expected).norm(dim=1).argsort()[: count if dtype == torch.float32 else count - count // 20]
    assert_close(actual[kept], expected[kept], dtype)


def test_a_mix_of_gelu_experts_with_gains(dtype):
    experts = random_experts(6, 2, 40, 24, dtype, "plain")._replace(is_gelu=True, gains=torch.rand(6) + 0.5)
    arguments = *torch.randn(2, 5, 40).to(dtype), experts
    assert_close(gpu.mix_experts(*moved(arguments)), cpu.mix_experts(*arguments), dtype)


@pytest.mark.parametrize(
    ("form", "is_shared_apart", "sizes", "counts"),
    [
        ("fp8 by 64", False, (72, 16), [1]),
        ("int4 by 32", True, (40, 16), [2]),
        pytest.param("fp8 by 128", False, (512, 704), [1, 9, 40, 70, 130, 700], marks=pytest.mark.gpu),
        pytest.param("int4 by 32", True, (512, 256), [1, 40, 130, 700], marks=pytest.mark.gpu),
    ],
)
def test_packed_experts_give_the_bits_of_their_expansion(dtype, form, is_shared_apart, sizes, counts):
    (width, inner), stacked = sizes, 7 - is_shared_apart
    shapes = (2 * inner, width), (width, inner)
    gate_up, down = (random_packed(stacked * outputs, inputs, dtype, form, bias=False) for outputs, inputs in shapes)
    apart = tuple(random_linear(*shape, dtype, bias=False) for shape in shapes) if is_shared_apart else None
    experts = random_experts(6, 2, *sizes, dtype, "shared")._replace(gate_up=gate_up, down=down, shared_apart=apart)
    rows, norm = moved((torch.randn(max(counts), width), random_norm(width)))

    def result(experts, count):
        return gpu.add_experts(gpu.enter(rows[:count], norm, dtype), moved(experts), norm).residual

    expected = result(cpu.prepare_experts(experts), len(rows))
    for count in counts:
        assert torch.equal(result(experts, count), expected[:count]), f"with {count} rows"


def test_every_row_gets_its_best_experts_with_ties_to_the_lowest():
    logits = torch.randint(4, (70, 6), generator=torch.Generator().manual_seed(0)).float()
    logits[3], logits[4, 1:], logits[5, 2] = torch.nan, -torch.inf, torch.inf
    sizes, members, _ = route(logits.to(DEVICE), 6, 3, has_shared=False)

    chosen = {pair: expert for expert, size in enumerate(sizes.tolist()) for pair in members[expert, :size].tolist()}
    assert sum(sizes.tolist()) == len(chosen)
    expected = logits.nan_to_num(-1).sort(dim=1, descending=True, stable=True).indices[:, :3]
    assert chosen == dict(enumerate(expected.flatten().tolist()))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((128, 8, 2048, 768), "plain"),
        ((256, 8, 512, 128), "shared"),
        ((6, 2, 72, 24), "over all"),
        ((64, 4, 256, 128), "sigmoid"),
        ((64, 4, 256, 128), "sigmoid, ungrouped"),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_among_any_others(dtype, shape, kind):
    torch.manual_seed(0)
    with DEVICE:
        experts, norm = random_experts(*shape, dtype, kind), random_norm(shape[2])
        rows = 3 * torch.randn(2100, shape[2])
    rows[2::5] = torch.nan  # As padding may be.

    def results(count):
        stream = gpu.add_experts(gpu.enter(rows[:count], norm, dtype), experts, norm)
        return [part[::5] for part in (stream.residual, stream.values, stream.squares)]

    expected = results(len(rows))
    for count in (1, 6, 8, 9, 17, 33, 70, 130, 300, 700):
        for few, many in zip(results(count), expected, strict=True):
            assert torch.equal(few, many[: len(few)]), f"with {count} rows"
