"""FP8 and INT4, with scales for each output and group of inputs."""

from dataclasses import dataclass

import torch

from draftline.kernels.packing import regrouped
from draftline.kernels.records import Linear
from draftline.models.weights import Weight
from draftline.models.weights.dense import DenseWeight, joined_bias


@dataclass(frozen=True)
class PackedWeight:
    operand: Linear

    def join(self, *others: Weight) -> Weight:
        layers = [part.operand for part in (self, *others)]
        if any(layer.bits != self.operand.bits for layer in layers):
            return DenseWeight(self.operand).join(*others)
        packings = [layer.packing for layer in layers if layer.packing]
        group, has_zeros = min(part.group for part in packings), any(part.has_zeros for part in packings)
        packings = [regrouped(part, group, has_zeros) for part in packings]
        packing = packings[0]._replace(scales=torch.cat([part.scales for part in packings], dim=1))
        return PackedWeight(Linear(torch.cat([layer.weight for layer in layers]), joined_bias(layers), packing=packing))

    def reorder(self, order: torch.Tensor) -> Weight:
        codes, bias, _, packing = self.operand
        assert packing
        order = order.to(codes.device)
        packing = packing._replace(scales=packing.scales.index_select(1, order))
        return PackedWeight(Linear(codes[order], None if bias is None else bias[order], packing=packing))
