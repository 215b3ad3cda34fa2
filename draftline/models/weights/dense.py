"""The plain format: a matrix of 16- or 32-bit floats."""

from dataclasses import dataclass

import torch

from draftline.kernels.records import Linear


@dataclass(frozen=True)
class DenseWeight:
    operand: Linear

    def join(self, *others: "DenseWeight") -> "DenseWeight":
        matrices, biases = zip(*(part.operand[:2] for part in (self, *others)), strict=True)
        return DenseWeight(Linear(torch.cat(matrices), None if biases[0] is None else torch.cat(biases)))

    def reorder(self, order: torch.Tensor) -> "DenseWeight":
        matrix, bias = self.operand[:2]
        order = order.to(matrix.device)
        return DenseWeight(Linear(matrix[order], None if bias is None else bias[order]))
