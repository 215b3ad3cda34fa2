"""The gated MLP with GELU, alone or beside experts. Its output is normed before it is added."""

import torch

from draftline.errors import SetupError
from draftline.kernels.adapters import Adapters
from draftline.kernels.records import Experts, Linear, Norm, Stream
from draftline.models.mlps.experts import load_experts, load_router
from draftline.models.mlps.swiglu import SwiGlu, gate_and_up_in_turn
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.resident import resident


class GeGlu(SwiGlu):
    def __init__(self, loader: WeightLoader, prefix: str, scale: float = 1.0) -> None:
        """`prefix` is the layer's, and `scale` multiplies its whole output."""
        super().__init__(loader, f"{prefix}mlp.")
        self._post_norm, self._scale = loader.norm(f"{prefix}post_feedforward_layernorm"), scale

    def forward(self, stream: Stream, next_norm: Norm | None, adapters: Adapters | None) -> Stream:
        return self._kernels.add_normed(stream, self._branch(stream, adapters), self._post_norm, next_norm, self._scale)

    def _branch(self, stream: Stream, adapters: Adapters | None) -> torch.Tensor:
        inner = self._kernels.gated(stream, self._gate_up.of(stream, adapters), is_gelu=True)
        return self._kernels.linear(inner, self._down.of(inner, adapters), torch.empty_like(stream.residual))


class GeGluAndExperts(GeGlu):
    """The MLP, the router and the experts each norm the stream for themselves, and so are their outputs."""

    def __init__(self, loader: WeightLoader, prefix: str, scale: float, count: int, top_k: int, width: int) -> None:
        super().__init__(loader, prefix, scale)
        if not 1 <= top_k <= count:
            raise SetupError(f"top_k_experts is {top_k}, but the model has {count} experts")
        hidden = loader.config.hidden_size
        gate_up, down = load_experts(loader, f"{prefix}experts.", count, width)
        router = Linear(load_router(loader, f"{prefix}router.proj", count))
        gains = loader.vector(loader.read(f"{prefix}router.per_expert_scale", (count,)))
        gate_up = gate_up.reorder(gate_and_up_in_turn(width, count))
        experts = Experts(router, gate_up.operand, down.operand, top_k, True, count, is_gelu=True, gains=gains)
        self._experts = resident(self._kernels.prepare_experts(experts))
        router_gain = loader.vector(loader.read(f"{prefix}router.scale", (hidden,))) * hidden**-0.5
        self._input_norms = loader.norm(f"{prefix}pre_feedforward_layernorm_2"), Norm(router_gain, self._post_norm.eps)
        self._output_norms = [loader.norm(f"{prefix}post_feedforward_layernorm_{number}") for number in (1, 2)]

    def forward(self, stream: Stream, next_norm: Norm | None, adapters: Adapters | None) -> Stream:
        kernels, dtype, dense = self._kernels, stream.values.dtype, self._branch(stream, adapters)
        rows, routed_by = (kernels.rms_norm(stream.residual, norm, dtype, is_vast=True) for norm in self._input_norms)
        pair = self._output_norms[0], kernels.mix_experts(rows, routed_by, self._experts), self._output_norms[1]
        return kernels.add_normed(stream, dense, self._post_norm, next_norm, self._scale, pair)
