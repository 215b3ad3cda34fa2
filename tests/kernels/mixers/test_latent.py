import pytest
import torch

from draftline.kernels.records import LatentInputs
from tests.support.kernel_inputs import (
    assert_close,
    cpu,
    gpu,
    layout_of,
    moved,
    random_cache,
    random_linear,
    random_norm,
)

RUNS = [(2, 0, 19), (1, -50, 2), (3, 127, 1)]


@pytest.mark.parametrize("has_query_norm", [True, False])
def test_latents_are_normed_turned_and_cached(dtype, has_query_norm):
    def project(kernels, rows, norm, inputs, layout, cache):
        latents = cache._replace(values=cache.keys[:, :, :24])
        return kernels.cache_latents(kernels.enter(rows, norm, dtype), inputs, layout, latents), cache.keys[16:]

    query_norm, latent_norm = random_norm(20) if has_query_norm else None, random_norm(24)
    inputs = LatentInputs(random_linear(20 + 24 + 12, 40, dtype), query_norm, latent_norm)
    arguments = torch.randn(22, 40), random_norm(40), inputs, layout_of(RUNS, 12), random_cache(1, 36, dtype)
    for actual, expected in zip(project(gpu, *moved(arguments)), project(cpu, *arguments), strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("layout", [None, layout_of(RUNS, 12)], ids=["plain", "turned"])
def test_each_head_has_its_own_matrix(dtype, layout):
    arguments = torch.randn(22, 3, 20).to(dtype), (torch.randn(3, 72, 20) / 4).to(dtype), layout
    assert_close(gpu.project_heads(*moved(arguments)), cpu.project_heads(*arguments), dtype)


@pytest.mark.gpu
def test_a_row_has_the_same_bits_among_any_number():
    rows, weights = moved((torch.randn(300, 20, 256).bfloat16(), torch.randn(20, 576, 256).bfloat16()))
    expected = gpu.project_heads(rows, weights, moved(layout_of([(1, 100, 300)], 64)))
    for count in (1, 9, 21, 49):
        layout = moved(layout_of([(1, 100, count)], 64))
        assert torch.equal(gpu.project_heads(rows[:count], weights, layout), expected[:count])
