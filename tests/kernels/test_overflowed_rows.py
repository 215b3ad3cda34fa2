"""What the GPU's kernels make of a row that float16 cannot hold. On Hopper these sizes take the CUDA kernels."""

import pytest
import torch

from draftline.kernels.records import FP8, AttentionInputs, LatentInputs, Stream
from tests.support.kernel_inputs import DEVICE, gpu, layout_of, moved, random_cache, random_linear, random_norm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy warns of each NaN.

HALF, LOST = torch.float16, 5
RUNS = [(2, 0, 9), (0, 0, 3)]


@pytest.fixture
def streams():
    """Two, of which the second has lost a row."""
    torch.manual_seed(0)
    sound = torch.randn(12, 128).to(DEVICE, HALF)
    lost = sound.clone()
    lost[LOST, 7] = torch.inf
    return [Stream(rows.float(), rows) for rows in (sound, lost)]


def assert_lost_alone(lost, sound, rows):
    is_lost = ~lost.isfinite().all(dim=1)
    assert is_lost.nonzero().flatten().tolist() == list(rows)
    assert torch.equal(lost[~is_lost], sound[~is_lost])


@pytest.mark.parametrize("count", [12, 70, 600])
def test_no_product_saturates(count):
    torch.manual_seed(0)
    sound, (up, down) = torch.randn(count, 64), moved((random_linear(128, 64, HALF), random_linear(64, 64, HALF)))
    loud, norm = sound.clone(), moved(random_norm(64))
    loud[LOST] *= 3000

    def mlp(rows):
        stream = gpu.enter(moved(rows), None, HALF)
        return gpu.add_projection(stream, gpu.gated(stream, up), down, norm).residual

    assert_lost_alone(mlp(loud), mlp(sound), [LOST])


@pytest.mark.parametrize(("has_norms", "cached"), [(False, HALF), (True, HALF), (False, FP8)])
def test_it_reaches_the_later_rows_of_its_sequence_and_no_others(streams, has_norms, cached):
    inputs = AttentionInputs(random_linear(8 * 64, 128, HALF), *[random_norm(64)] * (2 * has_norms))
    inputs, layout, cache = moved((inputs, layout_of(RUNS, 64), random_cache(2, 64, cached)))
    sound, lost = (gpu.attend(gpu.project_qkv(own, inputs, layout, cache), cache, layout, 0.1) for own in streams)
    assert_lost_alone(lost, sound, range(LOST, 9))


def test_so_it_does_in_latent_attention(streams):
    inputs = LatentInputs(random_linear(2 * 48 + 48, 128, HALF), None, random_norm(32))
    inputs, layout, cache = moved((inputs, layout_of(RUNS, 16), random_cache(1, 48, HALF)))
    cache = cache._replace(values=cache.keys[:, :, :32])
    sound, lost = (
        gpu.attend(gpu.cache_latents(own, inputs, layout, cache).view(12, 2, 48), cache, layout, 0.1) for own in streams
    )
    assert_lost_alone(lost, sound, range(LOST, 9))
