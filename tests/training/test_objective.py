import torch

from draftline.training import objective
from draftline.training.objective import step_weights


def test_a_draft_weighs_as_much_as_the_tokens_that_hang_on_it():
    right = torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 1.0], [1.0, 1.0, 1.0]])
    is_in_answer = torch.tensor([[True, True, True], [True, True, False], [True, True, False]])
    expected = torch.tensor([[1.4, 0.6, 1.0], [0.4, 0.4, 0.0], [0.2, 0.2, 0.0]])
    torch.testing.assert_close(step_weights(right, is_in_answer), expected)


def test_without_a_floor_the_weights_are_the_gradient_of_tokens_per_round(monkeypatch):
    monkeypatch.setattr(objective, "_LEAST_CHANCE", 0.0)
    logs = torch.rand(5, 7, generator=torch.Generator().manual_seed(0)).log().requires_grad_()
    with torch.enable_grad():
        logs.cumsum(0).exp().sum().backward()
    torch.testing.assert_close(step_weights(logs.detach().exp(), torch.ones(5, 7, dtype=torch.bool)), logs.grad)
