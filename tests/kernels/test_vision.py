"""The pictures' GPU kernels against their CPU versions."""

import pytest
import torch
from torch import nn

from draftline.kernels import cpu, gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("size", [1, 5, 131])
def test_resample(axis, size):
    torch.manual_seed(0)
    image = torch.randint(256, (9, 140, 3), dtype=torch.uint8).permute(2, 0, 1)
    firsts, weights = torch.randint(image.shape[axis], (1, size)), torch.randint(-(2**20), 2**21, (4, size))
    taps = torch.cat([firsts, weights]).int()
    resampled = gpu.vision.resample(image.to(DEVICE), taps.to(DEVICE), axis)
    assert torch.equal(resampled.cpu(), cpu.vision.resample(image, taps, axis))


@torch.no_grad()
@pytest.mark.parametrize("width", [32, 768])
def test_add_layer_norm(dtype, width):
    norm = nn.LayerNorm(width, dtype=dtype)
    norm.weight.normal_(), norm.bias.normal_()
    residual, update = (3 + torch.randn(2, 5, width)).to(dtype)
    expected = cpu.vision.add_layer_norm(expected_sum := residual.clone(), update, norm)

    rows = gpu.vision.add_layer_norm(residual := residual.to(DEVICE), update.to(DEVICE), norm.to(DEVICE))

    assert torch.equal(residual.cpu(), expected_sum)
    torch.testing.assert_close(rows.cpu(), expected)


@pytest.mark.gpu
@torch.no_grad()
def test_linear_gelu_has_the_tanh_form():
    linear, rows = nn.Linear(64, 64), torch.linspace(-4, 4, 4096).view(64, 64)
    nn.init.eye_(linear.weight)
    expected = cpu.vision.linear_gelu(rows, linear)
    # The exact form differs by 5e-4.
    torch.testing.assert_close(gpu.vision.linear_gelu(rows.cuda(), linear.cuda()).cpu(), expected, rtol=0, atol=1e-4)
