"""What the `config.json` of any published head says of its layers, whichever trainer wrote it."""

import logging
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from transformers import LlamaConfig

from draftline.errors import SetupError
from draftline.models.heads.unbuilt import CHECKED_KEYS, refuse_unbuilt_keys, unbuilt

log = logging.getLogger(__name__)

_TAP_KEYS = {
    "eagle_aux_hidden_state_layer_ids": 0,
    "aux_hidden_state_layer_ids": 0,
    "eagle_config.eagle_aux_hidden_state_layer_ids": 1,  # SpecForge
    "target_layer_ids": 1,  # DeepSpec, z-lab
    "aux_hidden_states_layer_ids": 1,  # AngelSlim
}
"""Each with what makes its ids ours: 1 where they name the layer that the stream leaves."""
_IDLE_KEYS = {
    # What the tensors show by themselves.
    *("attention_bias", "bias", "mlp_bias", "qkv_bias", "draft_vocab_size", "vocab_size", "tie_word_embeddings"),
    # Training.
    *("attention_dropout", "embed_requires_grad", "initializer_range", "pretraining_tp", "step_loss_decay"),
    *("ttt_length", "draft_num_hidden_layers", "use_cache", "num_anchors", "loss_decay_gamma", "confidence_head_alpha"),
    # Where the file came from, and what it copied from the target's.
    *("auto_map", "dtype", "torch_dtype", "transformers_version", "speculators_config", "speculators_version"),
    *("speculators_model_type", "target_model_type", "num_target_layers", "max_window_layers", "modal_type"),
}
_IDLE_ENDINGS = ("_token_id", "_token_index", "_name_or_path")


class LayerConfig(BaseModel):
    """The file's keys, with its nested tables flattened."""

    model_config = ConfigDict(extra="allow", frozen=True)

    architectures: list[str] = []
    hidden_size: PositiveInt
    target_hidden_size: PositiveInt | None = None
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt = 1
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    v_head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6

    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True

    max_position_embeddings: PositiveInt = 2048
    rope_theta: PositiveFloat = 10000.0
    rope_parameters: dict[str, Any] = {}
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)

    feature_layers: tuple[int, ...] = ()
    """In Draftline's numbering; empty if the file names none."""

    @classmethod
    def read(cls, name: str, flattened: dict[str, Any]) -> Self:
        """Refuses a key that asks for what is not built, and logs any that it does not know."""
        refuse_unbuilt_keys(name, {key: value for key, value in flattened.items() if key not in cls.model_fields})
        try:
            config = cls.model_validate(flattened)
        except ValidationError as error:
            problem = error.errors()[0]
            raise SetupError(f"head {name}: config.json: {problem['loc'][0]}: {problem['msg']}") from error
        for key, is_unbuilt in config._unbuilt().items():
            if is_unbuilt:
                raise unbuilt(name, key, getattr(config, key))
        extra = (config.model_extra or {}).keys() - _IDLE_KEYS - CHECKED_KEYS
        if unknown := sorted(key for key in extra if not key.endswith(_IDLE_ENDINGS)):
            log.warning(
                "head %s: config.json has keys that Draftline does not know: %s. If they change its forward pass, "
                "fewer drafts will be accepted",
                name,
                ", ".join(unknown),
            )
        return config

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """How many of a head's features RoPE turns."""
        return int(self.head_size * self.partial_rotary_factor)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, how many of the latest positions it attends to; None is all."""
        if self.layer_types is None:
            return (self.sliding_window if self.use_sliding_window else None,) * self.num_hidden_layers
        kinds = self.layer_types[: self.num_hidden_layers]
        return tuple(self.sliding_window if kind == "sliding_attention" else None for kind in kinds)

    def layer_config(self) -> LlamaConfig:
        """In the terms that the target's layers and RoPE are built from."""
        rope = {"rope_theta": self.rope_theta} | self.rope_parameters
        axes = self._axes({key: rope.pop(key) for key in ("mrope_section", "mrope_interleaved") if key in rope})
        rope.pop("type", None)
        rope["rope_type"] = "default" if self._rope_type == "mrope" else self._rope_type
        config = LlamaConfig(rope_parameters=rope, max_position_embeddings=self.max_position_embeddings)
        # Set afterwards, since Llama's class knows no axes and wants the heads to divide the hidden size.
        config.rope_parameters = rope | axes | {"partial_rotary_factor": self.partial_rotary_factor}
        config.update(self.model_dump(include={"hidden_size", "intermediate_size", "num_attention_heads"}))
        config.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        config.head_dim, config.rms_norm_eps = self.head_size, self.rms_norm_eps
        config.rotary_size = self.rotary_size
        return config

    def _axes(self, stated: dict[str, Any]) -> dict[str, Any]:
        """The keys of multimodal RoPE, as its trainer took them."""
        return stated

    def _unbuilt(self) -> dict[str, bool]:
        """By key, whether its value is one that is not built."""
        return {
            "target_hidden_size": self.target_hidden_size not in (None, self.hidden_size),
            "v_head_dim": self.v_head_dim not in (None, self.head_size),
            "layer_types": len(self.windows) != self.num_hidden_layers,
            "partial_rotary_factor": bool(self.rotary_size % 2 or not self.rotary_size),
            "rope_parameters": any(isinstance(value, dict) for value in self.rope_parameters.values()),
        }

    @property
    def _rope_type(self) -> str:
        return self.rope_parameters.get("rope_type") or self.rope_parameters.get("type") or "default"


def flattened(name: str, stored: dict[str, Any], own_table: str) -> dict[str, Any]:
    """`own_table` is where some trainers keep the keys of the head's design. Those win over the top level's."""
    values = dict(stored)

    def take(key: str, kind: Any) -> Any:
        try:
            return TypeAdapter(kind).validate_python(values.pop(key, None) or kind())
        except ValidationError as error:
            raise SetupError(f"head {name}: config.json: {key}: {error.errors()[0]['msg']}") from error

    if layer := take("transformer_layer_config", dict):  # speculators
        values |= {"model_type": None} | layer
    nested = take(own_table, dict)
    values |= {f"{own_table}.{key}" if f"{own_table}.{key}" in _TAP_KEYS else key: nested[key] for key in nested}
    stated = [[tap + shift for tap in take(key, list[int])] for key, shift in _TAP_KEYS.items()]
    rope = take("rope_parameters", dict) | take("rope_scaling", dict)
    if "partial_rotary_factor" in rope:
        values["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    values |= {"feature_layers": next(filter(None, stated), None), "rope_parameters": rope}
    return {key: value for key, value in values.items() if value is not None}
