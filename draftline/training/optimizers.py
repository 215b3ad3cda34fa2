"""Muon for the head's matrices, and AdamW for its gains."""

from typing import Any

import torch


def make_optimizers(weights: list[torch.Tensor], rate: float) -> list[torch.optim.Optimizer]:
    matrices, gains = ([weight for weight in weights if weight.ndim == ndim] for ndim in (2, 1))
    muon = torch.optim.Muon if matrices[0].is_cuda else Float32Muon
    return [
        muon(matrices, rate, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(gains, rate, betas=(0.9, 0.99), weight_decay=0.0),
    ]


class Float32Muon(torch.optim.Muon):
    """torch orthogonalises in bfloat16, which most CPUs multiply twenty times slower. The state is the same."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                average = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                direction = _orthogonal(weight.grad.lerp(average, group["momentum"]), group)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction, alpha=group["lr"] * 0.2 * max(weight.shape) ** 0.5)  # AdamW's size of step.


def _orthogonal(matrix: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """Newton-Schulz: an odd polynomial, applied again and again, brings each singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T, group).T
    linear, cubic, quintic = group["ns_coefficients"]
    matrix = matrix / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        square = matrix @ matrix.T
        matrix = linear * matrix + (cubic * square + quintic * square @ square) @ matrix
    return matrix
