import torch
from transformers import LlamaConfig

from draftline.kernels.records import Linear
from draftline.models.families import llama
from draftline.models.weights.dense import DenseWeight
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.tensors import random_weight
from tests.support.kernel_inputs import cpu, layout_of, random_cache, random_linear
from tests.support.tiny_models import SIZES


def test_joining_and_reordering_move_whole_outputs():
    torch.manual_seed(0)
    parts, inputs = [random_linear(outputs, 8, torch.float32) for outputs in (4, 2, 6)], torch.randn(3, 8)
    first, *others = map(DenseWeight, parts)
    order = torch.randperm(12)
    expected = torch.cat([cpu.linear(inputs, part) for part in parts], dim=1)[:, order]
    torch.testing.assert_close(cpu.linear(inputs, first.join(*others).reorder(order).operand), expected)


class ScaledWeight:
    """Another format: a matrix and a scale for each output."""

    def __init__(self, matrix, scales):
        self._matrix, self._scales = matrix, scales

    @property
    def operand(self):
        return Linear(self._matrix * self._scales)

    def join(self, *others):
        parts = self, *others
        return ScaledWeight(torch.cat([part._matrix for part in parts]), torch.cat([part._scales for part in parts]))

    def reorder(self, order):
        return ScaledWeight(self._matrix[order], self._scales[order])


class ScalingLoader(WeightLoader):
    def weight(self, name, outputs, inputs):
        scales = 2.0 ** torch.randint(-4, 5, (outputs, 1))
        return ScaledWeight(self.dense(name, outputs, inputs).weight / scales, scales)


def test_a_layer_takes_its_weights_in_any_format():
    def output(loader_class):
        torch.manual_seed(0)
        device, cache = torch.device("cpu"), random_cache(2, 16, torch.float32)
        stream = cpu.enter(torch.randn(5, 64), None, torch.float32)
        loader = loader_class(
            lambda *asked: random_weight(*asked, device), lambda _: False, LlamaConfig(**SIZES), device, torch.float32
        )
        return llama.load_layer(loader, "").forward(stream, layout_of([(0, 3, 5)], 16), cache, None).residual

    assert torch.equal(output(ScalingLoader), output(WeightLoader))
