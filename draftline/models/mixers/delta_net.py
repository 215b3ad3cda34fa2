"""Gated DeltaNet: a short convolution, then a recurrent state for each head in place of a KV cache."""

from typing import Any

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import DeltaNet, DeltaSizes, Layout, Norm, RecurrentCache, Stream
from draftline.models.adapters.projection import Projection
from draftline.models.weights.loader import WeightLoader


def delta_sizes(config: Any) -> DeltaSizes:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    if value_heads % key_heads:
        raise SetupError(f"linear_num_value_heads is {value_heads}, no multiple of the {key_heads} key heads")
    head_sizes = config.linear_key_head_dim, config.linear_value_head_dim
    return DeltaSizes(key_heads, value_heads, *head_sizes, config.linear_conv_kernel_dim)


class GatedDeltaNet:
    def __init__(self, loader: WeightLoader, prefix: str) -> None:
        kernels, hidden, sizes = kernels_for(loader.device), loader.config.hidden_size, delta_sizes(loader.config)
        outputs = {"qkv": sizes.channels, "z": sizes.values, "b": sizes.value_heads, "a": sizes.value_heads}
        parts = [loader.adaptable(f"{prefix}in_proj_{name}", size, hidden) for name, size in outputs.items()]
        # Quantised checkpoints keep the rates in 16 bits, and those then take a product of their own.
        are_alike = len({part.weight.operand.bits for part in parts}) == 1
        first, *rest = parts if are_alike else parts[:2]
        self._kernels, self._input = kernels, Projection(first.join(*rest), loader.device)
        self._rates = None if are_alike else Projection(parts[2].join(parts[3]), loader.device)
        self._output = Projection(loader.adaptable(f"{prefix}out_proj", hidden, sizes.values), loader.device)

        def vector(name: str, *shape: int) -> Any:
            return loader.read(prefix + name, shape).to(loader.device).float()

        self._net = DeltaNet(
            sizes,
            vector("conv1d.weight", sizes.channels, 1, sizes.taps)[:, 0].T.contiguous(),
            vector("A_log", sizes.value_heads).exp(),
            vector("dt_bias", sizes.value_heads),
            Norm(vector("norm.weight", sizes.value_size), loader.config.rms_norm_eps),
        )

    def forward(self, stream: Stream, layout: Layout, cache: RecurrentCache | None, next_norm: Norm | None) -> Stream:
        rates = self._kernels.project(stream, self._rates.of(stream, layout.adapters)) if self._rates else None
        projected = self._kernels.project(stream, self._input.of(stream, layout.adapters))
        mixed = self._kernels.delta_net(projected, self._net, layout, cache, rates)
        return self._kernels.add_projection(stream, mixed, self._output.of(mixed, layout.adapters), next_norm)
