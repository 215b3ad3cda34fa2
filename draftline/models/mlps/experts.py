"""A mixture of SwiGLU experts, of which a softmax router picks the best few for each token."""

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import Experts, Norm, Stream
from draftline.models.mlps.swiglu import gate_and_up_in_turn
from draftline.models.weights import Weight
from draftline.models.weights.loader import WeightLoader


class MixtureOfExperts:
    def __init__(self, loader: WeightLoader, prefix: str, count: int, width: int, renormalises: bool) -> None:
        self._kernels, top_k = kernels_for(loader.device), loader.config.num_experts_per_tok
        if not 1 <= top_k <= count:
            raise SetupError(f"num_experts_per_tok is {top_k}, but the model has {count} experts")
        gate_up, down = _load_experts(loader, f"{prefix}experts.", count, width)
        self._experts = Experts(
            loader.dense(f"{prefix}gate", count, loader.config.hidden_size),
            gate_up.reorder(gate_and_up_in_turn(width, count)).operand,
            down.operand,
            top_k,
            renormalises,
        )

    def forward(self, stream: Stream, next_norm: Norm | None) -> Stream:
        return self._kernels.add_experts(stream, self._experts, next_norm)


def _load_experts(loader: WeightLoader, prefix: str, count: int, width: int) -> tuple[Weight, Weight]:
    """Each expert's gate and then its up; each expert's down. A checkpoint has them apart, or in two stacks."""
    hidden = loader.config.hidden_size
    if loader.has(f"{prefix}0.gate_proj.weight"):
        gate, *rest = (
            loader.weight(f"{prefix}{n}.{part}_proj", width, hidden) for n in range(count) for part in ("gate", "up")
        )
        down, *downs = (loader.weight(f"{prefix}{n}.down_proj", hidden, width) for n in range(count))
        if any(part.operand.bias is not None for part in (gate, *rest, down, *downs)):
            raise SetupError(f"the experts in {prefix[:-1]} have biases, which are not built")
        return gate.join(*rest), down.join(*downs)
    stacks = {f"{prefix}gate_up_proj": (count, 2 * width, hidden), f"{prefix}down_proj": (count, hidden, width)}
    # Qwen3-VL's are published as [in, out]. One of the two may be square, but not both.
    is_transposed = all(
        loader.shape_of(name) == (count, inputs, outputs) for name, (_, outputs, inputs) in stacks.items()
    )
    gate_up, down = (loader.stack(name, *shape, is_transposed) for name, shape in stacks.items())
    return gate_up, down
