"""Mixtures of SwiGLU experts, of which a router picks the best few for each token."""

import torch

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.adapters import Adapters
from draftline.kernels.records import Experts, Linear, Norm, SigmoidRouting, Stream
from draftline.models.mlps.swiglu import gate_and_up_in_turn
from draftline.models.weights import Weight
from draftline.models.weights.loader import WeightLoader
from draftline.models.weights.resident import resident


class _Mixture:
    def __init__(
        self, loader: WeightLoader, prefix: str, count: int, width: int, shared: str, shared_width: int
    ) -> None:
        """A shared expert takes every token."""
        self._kernels, top_k = kernels_for(loader.device), loader.config.num_experts_per_tok
        if not 1 <= top_k <= count:
            raise SetupError(f"num_experts_per_tok is {top_k}, but the model has {count} experts")
        if shared_width not in (0, width):
            raise SetupError(f"a shared expert must be as wide as the others, {width}; this one has {shared_width}")
        gate_up, down = load_experts(loader, f"{prefix}experts.", count, width)
        gate_up, apart = gate_up.reorder(gate_and_up_in_turn(width, count)), None
        if shared_width:
            shared_gate_up, shared_down = _load_apart(loader, [f"{prefix}{shared}."], width)
            shared_gate_up = shared_gate_up.reorder(gate_and_up_in_turn(width))
            if (shared_gate_up.operand.bits, shared_down.operand.bits) == (gate_up.operand.bits, down.operand.bits):
                gate_up, down = gate_up.join(shared_gate_up), down.join(shared_down)
            else:
                apart = shared_gate_up.operand, shared_down.operand
        router = Linear(load_router(loader, f"{prefix}gate", count))
        stacks = gate_up.operand, down.operand
        experts = Experts(router, *stacks, top_k, True, count, bool(shared_width), shared_apart=apart)
        self._experts = resident(self._kernels.prepare_experts(experts))

    def forward(self, stream: Stream, next_norm: Norm | None, adapters: Adapters | None) -> Stream:
        return self._kernels.add_experts(stream, self._experts, next_norm)


class SoftmaxExperts(_Mixture):
    """A shared expert has a gate of its own."""

    def __init__(
        self, loader: WeightLoader, prefix: str, count: int, width: int, renormalises: bool, shared_width: int = 0
    ) -> None:
        super().__init__(loader, prefix, count, width, "shared_expert", shared_width)
        router = self._experts.router.weight
        if shared_width:  # Twice, since the quickest products take an even number of outputs.
            router = torch.cat([router, load_router(loader, f"{prefix}shared_expert_gate", 1).expand(2, -1)])
        self._experts = self._experts._replace(router=resident(Linear(router)), renormalises=renormalises)


class SigmoidExperts(_Mixture):
    """DeepSeek-V3's: a bias and the experts' groups sway the choice, but not the shares."""

    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        config = loader.config
        count, width, groups = config.n_routed_experts, config.moe_intermediate_size, config.n_group
        if count % groups or count < 2 * groups or config.topk_group * count // groups < config.num_experts_per_tok:
            raise SetupError(f"n_group {groups} and topk_group {config.topk_group} do not fit {count} experts")
        super().__init__(loader, prefix, count, width, "shared_experts", width * config.n_shared_experts)
        bias = loader.read(f"{prefix}gate.e_score_correction_bias", (count,)).to(loader.device, torch.float32)
        sigmoid = SigmoidRouting(bias, groups, config.topk_group, float(config.routed_scaling_factor))
        self._experts = self._experts._replace(renormalises=config.norm_topk_prob, sigmoid=sigmoid)


def load_router(loader: WeightLoader, name: str, outputs: int) -> torch.Tensor:
    return loader.matrix(loader.read(f"{name}.weight", (outputs, loader.config.hidden_size)))


def load_experts(loader: WeightLoader, prefix: str, count: int, width: int) -> tuple[Weight, Weight]:
    """Each expert's gate and then its up; each expert's down. A checkpoint has them apart, or in two stacks."""
    hidden = loader.config.hidden_size
    if loader.has(f"{prefix}0.gate_proj.weight"):
        return _load_apart(loader, [f"{prefix}{number}." for number in range(count)], width)
    stacks = {f"{prefix}gate_up_proj": (count, 2 * width, hidden), f"{prefix}down_proj": (count, hidden, width)}
    # Qwen3-VL's are published as [in, out]. One of the two may be square, but not both.
    is_transposed = all(
        loader.shape_of(name) == (count, inputs, outputs) for name, (_, outputs, inputs) in stacks.items()
    )
    gate_up, down = (loader.stack(name, *shape, is_transposed) for name, shape in stacks.items())
    return gate_up, down


def _load_apart(loader: WeightLoader, prefixes: list[str], width: int) -> tuple[Weight, Weight]:
    hidden = loader.config.hidden_size
    gate, *rest = (loader.weight(f"{at}{part}_proj", width, hidden) for at in prefixes for part in ("gate", "up"))
    down, *downs = (loader.weight(f"{at}down_proj", hidden, width) for at in prefixes)
    if any(part.operand.bias is not None for part in (gate, *rest, down, *downs)):
        raise SetupError(f"the expert {prefixes[0][:-1]} or another has biases, which are not built")
    return gate.join(*rest), down.join(*downs)
