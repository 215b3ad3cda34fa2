"""What a layer's kernels take of its weights."""

from typing import NamedTuple

import torch


class Norm(NamedTuple):
    gain: torch.Tensor
    eps: float


class Packing(NamedTuple):
    """What turns a quantised weight's codes into numbers. `kernels/packing.py` has the layout."""

    scales: torch.Tensor
    """[groups, outputs, 1 or 2], in the model's dtype: the scale, and perhaps the zero point."""
    bits: int
    group: int
    """How many inputs share a scale."""
    inputs: int

    @property
    def has_zeros(self) -> bool:
        return self.scales.shape[2] == 2


class Linear(NamedTuple):
    """A weight, as the products take it."""

    weight: torch.Tensor
    """[outputs, inputs]; or with a `packing`, each output's codes in int32 words."""
    bias: torch.Tensor | None = None
    addend: torch.Tensor | None = None
    """float32 [N, outputs], for one call: added after the bias, before whatever is fused in. -0.0 changes no bit."""
    packing: Packing | None = None

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def bits(self) -> int:
        """Of each weight."""
        return self.packing.bits if self.packing else 8 * self.weight.element_size()


class SigmoidRouting(NamedTuple):
    """An expert's share is the sigmoid of its logit, and a shared one's is 1."""

    bias: torch.Tensor
    """float32. It is added to the sigmoids for the choice alone."""
    groups: int
    best_groups: int
    """Experts are chosen from so many groups, ranked by the sum of their best two."""
    scale: float


class Experts(NamedTuple):
    router: Linear
    gate_up: Linear
    """One expert's outputs after another's, each with gate and up in turn."""
    down: Linear
    top_k: int
    renormalises: bool
    """Whether the chosen experts' shares are made to add up to 1."""
    routed: int
    """How many experts the router chooses from. It may have further outputs."""
    has_shared: bool = False
    """Whether one more expert takes every row, weighed by the sigmoid of the router's next output."""
    sigmoid: SigmoidRouting | None = None
    """None is a softmax."""
    is_gelu: bool = False
    gains: torch.Tensor | None = None
    """float32: a factor for each expert's output."""
    shared_apart: tuple[Linear, Linear] | None = None
    """The shared expert's two layers, if their format is not the others'. Otherwise they end the two stacks."""

    @property
    def stacked(self) -> int:
        return self.routed + (self.has_shared and not self.shared_apart)

    @property
    def width(self) -> int:
        """Of one expert, between its two layers."""
        return self.gate_up.outputs // (2 * self.stacked)


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_size + self.values


class DeltaNet(NamedTuple):
    """What lies between a Gated DeltaNet's two projections, in float32."""

    sizes: DeltaSizes
    taps: torch.Tensor
    """[taps, channels], the oldest input's first."""
    decay: torch.Tensor
    decay_bias: torch.Tensor
    norm: Norm


class Codebooks(NamedTuple):
    """DFlash 2's two tables, [vocabulary, rank], which score how well one token follows another."""

    predecessors: torch.Tensor
    successors: torch.Tensor
