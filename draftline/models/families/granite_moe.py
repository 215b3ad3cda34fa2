"""GraniteMoE: Llama's attention, experts, and four multipliers.

No kernel knows of them. The residual stream is kept divided by `residual_multiplier`, so that branches are added as
they are and only the norms' epsilon changes. The final norm divides by `logits_scaling`.
"""

from typing import Any

from draftline.kernels.records import Norm
from draftline.models.families import llama
from draftline.models.families.naming import Naming
from draftline.models.layer import Layer, Stack
from draftline.models.mixers.attention import Attention
from draftline.models.mlps.experts import SoftmaxExperts
from draftline.models.weights.loader import WeightLoader

NAMING = Naming(
    {
        "mlp.gate": "block_sparse_moe.router.layer",
        "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
        "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
    }
)
RESAVED_NAMING = Naming({"mlp.gate": "block_sparse_moe.router", "mlp": "block_sparse_moe"})
"""The names of transformers' own modules, as in a saved state dict."""


def covers(config: Any) -> bool:
    return config.model_type == "granitemoe" and config.hidden_act == "silu" and config.residual_multiplier > 0


def load_stack(loader: WeightLoader) -> Stack:
    config, stack = loader.config, llama.load_stack(loader, _load_layer)
    final_gain, final_eps = _for_the_stream(stack.final_norm, config)
    return stack._replace(
        input_norms=[_for_the_stream(norm, config) for norm in stack.input_norms],
        final_norm=Norm(final_gain / config.logits_scaling, final_eps),
        input_scale=config.embedding_multiplier / config.residual_multiplier,
    )


def _load_layer(loader: WeightLoader, _index: int, prefix: str) -> Layer:
    config = loader.config
    return Layer(
        Attention(loader, f"{prefix}self_attn.", scale=config.attention_multiplier),
        _for_the_stream(loader.norm(f"{prefix}post_attention_layernorm"), config),
        SoftmaxExperts(loader, f"{prefix}mlp.", config.num_local_experts, config.intermediate_size, renormalises=True),
    )


def _for_the_stream(norm: Norm, config: Any) -> Norm:
    return norm._replace(eps=norm.eps / config.residual_multiplier**2)
