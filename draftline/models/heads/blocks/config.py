"""Reads the `config.json` of a block drafter: z-lab's and SpecForge's dialect, DeepSpec's, or speculators'."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from draftline.errors import SetupError
from draftline.models.heads.layer_config import LayerConfig, flattened
from draftline.models.layer import SLIDING

_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dspark": {"markov_rank": 256, "enable_confidence_head": True},
    "dflash2": {"sliding_window_non_causal": True, "conv_kernel_size": 2, "selector_rank": 256},
}


class BlockConfig(LayerConfig):
    block_size: PositiveInt = 16
    mask_token_id: NonNegativeInt | None = None
    """None in a head of our own, which stores its masks' embeddings."""
    sample_from_anchor: bool = False
    """Whether a row guesses the token after its position, and not the one at it."""
    num_target_layers: PositiveInt | None = None
    attention_mode: Literal["gqa"] = "gqa"
    projector_type: Literal["dflash", "dspark"] | None = None
    max_window_layers: NonNegativeInt = 28
    is_causal: bool | None = None
    sliding_window_non_causal: bool = False

    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: NonNegativeFloat = 0.0

    markov_rank: NonNegativeInt = 0
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True

    conv_kernel_size: NonNegativeInt = 0
    conv_group_size: PositiveInt = 16
    selector_rank: NonNegativeInt = 0
    selector_top_k: PositiveInt = 16

    @property
    def first_guessing_row(self) -> int:
        return 0 if self.sample_from_anchor else 1

    @property
    def most_drafts(self) -> int:
        return self.block_size - self.first_guessing_row

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(self.sliding_window if slides and self.use_sliding_window else None for slides in self._sliding)

    @property
    def causal_layers(self) -> tuple[bool, ...]:
        """In the others a row sees its whole block."""
        if self.is_causal is not None:
            return (self.is_causal,) * self.num_hidden_layers
        return tuple(slides and not self.sliding_window_non_causal for slides in self._sliding)

    @property
    def _sliding(self) -> list[bool]:
        if self.layer_types:
            return [kind == SLIDING for kind in self.layer_types[: self.num_hidden_layers]]
        # As Qwen3's config fills the list in.
        slides = "use_sliding_window" in self.model_fields_set and self.use_sliding_window and bool(self.sliding_window)
        return [slides and layer >= self.max_window_layers for layer in range(self.num_hidden_layers)]

    def _axes(self, stated: dict[str, Any]) -> dict[str, Any]:
        """It counts an image's tokens one by one, so all three axes would be alike."""
        return {}

    def _unbuilt(self) -> dict[str, bool]:
        layers = zip(self.windows, self.causal_layers, strict=False)
        return super()._unbuilt() | {
            "block_size": not self.most_drafts,
            "sliding_window": any(window and window < self.block_size for window, is_causal in layers if not is_causal),
            "markov_head_type": self.markov_rank > 0 and self.markov_head_type != "vanilla",
            "markov_rank": self.markov_rank > 0 and self.selector_rank > 0,
            "conv_group_size": self.conv_kernel_size > 0 and self.hidden_size % self.conv_group_size > 0,
        }


def is_block_config(stored: dict[str, Any]) -> bool:
    return "dflash_config" in stored or any(name in _design_names(stored) for name in ("dflash", "dspark"))


def read_block_config(name: str, stored: dict[str, Any], target_layers: int) -> BlockConfig:
    values = flattened(name, stored, "dflash_config")
    is_dspark = "dspark" in _design_names(stored) or values.get("projector_type") == "dspark"
    defaults: dict[str, Any] = {"sample_from_anchor": is_dspark}
    if (algorithm := str(stored.get("speculators_model_type"))) in _SPECULATORS_DEFAULTS:
        defaults |= {"block_size": 8} | _SPECULATORS_DEFAULTS[algorithm]
    if "causal" in values:  # vLLM's name.
        defaults["is_causal"] = values.pop("causal")
    config = BlockConfig.read(name, defaults | values)
    if config.mask_token_id is None:
        raise SetupError(f"head {name} is a block drafter, but its config.json has no mask_token_id")
    taps = config.feature_layers or _even_taps(target_layers, config.num_hidden_layers)
    return config.model_copy(update={"feature_layers": taps})


def _design_names(stored: dict[str, Any]) -> str:
    return f"{stored.get('architectures')} {stored.get('speculators_model_type')}".lower()


def _even_taps(target_layers: int, count: int) -> tuple[int, ...]:
    """z-lab's default: one for each of the drafter's layers, from the target's second to its third from last."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + tap * (target_layers - 4) / (count - 1)) + 1 for tap in range(count))
