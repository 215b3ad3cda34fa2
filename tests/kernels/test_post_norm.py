import pytest
import torch

from draftline.kernels.records import AttentionInputs, Stream
from tests.support.kernel_inputs import (
    assert_close,
    cpu,
    gpu,
    ints,
    layout_of,
    moved,
    random_cache,
    random_linear,
    random_norm,
)


@pytest.mark.parametrize("has_pair", [False, True])
def test_a_normed_branch_joins_a_stream_of_any_size(dtype, has_pair):
    """Gemma 3's stream reaches 800,000, whose square the usual integers do not hold."""
    residual = torch.randn(3, 72) * torch.tensor([[1e-2], [1], [1e6]])
    pair = (random_norm(72), torch.randn(3, 72), random_norm(72)) if has_pair else None
    arguments = Stream(residual, residual.to(dtype)), torch.randn(3, 72), random_norm(72), random_norm(72), 0.7, pair
    actual, expected = gpu.add_normed(*moved(arguments)), cpu.add_normed(*arguments)
    torch.testing.assert_close(actual.residual.cpu(), expected.residual)
    assert_close(actual.values, expected.values, dtype)
    assert_close(gpu.rms_norm(actual.residual, moved(arguments[3]), dtype, is_vast=True), expected.values, dtype)


def test_a_cap_leaves_padding_out_of_reach():
    logits = torch.tensor([[-torch.inf, -1e4, -20, 0, 0.01, 45, 1e4]])
    expected = torch.tensor([[-torch.inf, -30, -17.48349, 0, 0.01, 27.15445, 30]])
    for found in (gpu.cap_logits(moved(logits), 30), cpu.cap_logits(logits, 30)):
        torch.testing.assert_close(found.cpu(), expected)


def test_a_scaled_lookup_rounds_as_the_host_does(dtype):
    arguments = torch.randn(9, 48).to(dtype), ints([3, 8])
    assert torch.equal(gpu.lookup(*moved(arguments), scale=73.5).cpu(), cpu.lookup(*arguments, scale=73.5))


def test_queries_alone(dtype):
    def project(kernels, rows, inputs, layout, cache):
        no_heads = cache._replace(keys=cache.keys[:, :0], values=cache.values[:, :0])
        return kernels.project_qkv(Stream(rows.float(), rows), inputs, layout, no_heads)

    inputs = AttentionInputs(random_linear(64, 40, dtype), *[random_norm(16)] * 2)
    arguments = torch.randn(2, 40).to(dtype), inputs, layout_of([(1, 7, 2)], 16), random_cache(2, 16, dtype)
    assert_close(project(gpu, *moved(arguments)), project(cpu, *arguments), dtype)
