import copy

import pytest
import torch

from draftline.training.optimizers import Float32Muon


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_the_cpus_muon_carries_on_from_torchs_and_takes_its_steps(shape):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.ones(shape, requires_grad=True) for _ in range(2)]
    theirs, ours = (
        kind([weight], 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for kind, weight in zip((torch.optim.Muon, Float32Muon), weights, strict=True)
    )
    weights[0].grad = torch.randn(shape, generator=generator)
    theirs.step()
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    start = weights[0].detach().clone()
    weights[1].data.copy_(start)

    for _ in range(3):
        weights[0].grad = weights[1].grad = torch.randn(shape, generator=generator)
        theirs.step()
        ours.step()

    assert (weights[1] - weights[0]).norm() < 0.02 * (weights[0] - start).norm()  # bfloat16's rounding.
