"""Reads the `config.json` of an EAGLE or EAGLE-3 head, in the dialect of any trainer."""

import logging
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from transformers import LlamaConfig

from draftline.errors import SetupError
from draftline.models.heads.unbuilt import CHECKED_KEYS, refuse_unbuilt_keys, unbuilt

log = logging.getLogger(__name__)

_TAP_KEYS = {
    "eagle_aux_hidden_state_layer_ids": 0,
    "aux_hidden_state_layer_ids": 0,
    "eagle_config.eagle_aux_hidden_state_layer_ids": 1,  # SpecForge
    "target_layer_ids": 1,  # DeepSpec
    "aux_hidden_states_layer_ids": 1,  # AngelSlim
}
"""Each with what makes its ids ours: 1 where they name the layer that the stream leaves."""
_ANGELSLIM_SECTIONS = [24, 20, 20]
_IDLE_KEYS = {
    # What the tensors show by themselves.
    *("attention_bias", "bias", "mlp_bias", "qkv_bias", "draft_vocab_size", "vocab_size", "tie_word_embeddings"),
    # Training.
    *("attention_dropout", "embed_requires_grad", "initializer_range", "pretraining_tp", "step_loss_decay"),
    *("ttt_length", "draft_num_hidden_layers", "use_cache"),
    # Where the file came from, and what it copied from the target's.
    *("auto_map", "dtype", "torch_dtype", "transformers_version", "speculators_config", "speculators_version"),
    *("speculators_model_type", "target_model_type", "num_target_layers", "max_window_layers", "modal_type"),
}
_IDLE_ENDINGS = ("_token_id", "_token_index", "_name_or_path")


class EagleConfig(BaseModel):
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

    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True

    max_position_embeddings: PositiveInt = 2048
    rope_theta: PositiveFloat = 10000.0
    rope_parameters: dict[str, Any] = {}
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)

    feature_layers: tuple[int, ...] = ()
    """In Draftline's numbering; empty if the file names none."""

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

    @property
    def is_angelslim_vlm(self) -> bool:
        """Its trainer interleaves any multimodal RoPE, and embeds an image's placeholder rather than its rows."""
        is_multimodal = "mrope_section" in self.rope_parameters or self._rope_type == "mrope"
        is_marked = getattr(self, "modal_type", None) == "VLM"
        return is_marked or (is_multimodal and "Eagle3LlamaForCausalLM" in self.architectures)

    def layer_config(self) -> LlamaConfig:
        """In the terms that the target's layers and RoPE are built from."""
        rope = {"rope_theta": self.rope_theta} | self.rope_parameters
        axes: dict[str, Any] = {key: rope.pop(key) for key in ("mrope_section", "mrope_interleaved") if key in rope}
        if self.is_angelslim_vlm and (self._rope_type == "mrope" or axes.get("mrope_interleaved")):
            axes = {"mrope_section": _ANGELSLIM_SECTIONS} | axes | {"mrope_interleaved": True}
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

    @property
    def _rope_type(self) -> str:
        return self.rope_parameters.get("rope_type") or self.rope_parameters.get("type") or "default"


def read_eagle_config(name: str, stored: dict[str, Any]) -> EagleConfig:
    values = _flattened(name, stored)
    refuse_unbuilt_keys(name, values)
    try:
        config = EagleConfig.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"head {name}: config.json: {problem['loc'][0]}: {problem['msg']}") from error
    is_unbuilt = {
        "target_hidden_size": config.target_hidden_size not in (None, config.hidden_size),
        "v_head_dim": config.v_head_dim not in (None, config.head_size),
        "layer_types": len(config.windows) != config.num_hidden_layers,
        "partial_rotary_factor": config.rotary_size % 2 or not config.rotary_size,
        "rope_parameters": any(isinstance(value, dict) for value in config.rope_parameters.values()),
    }
    for key in filter(is_unbuilt.get, is_unbuilt):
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


def _flattened(name: str, stored: dict[str, Any]) -> dict[str, Any]:
    values = dict(stored)

    def take(key: str, kind: Any) -> Any:
        try:
            return TypeAdapter(kind).validate_python(values.pop(key, None) or kind())
        except ValidationError as error:
            raise SetupError(f"head {name}: config.json: {key}: {error.errors()[0]['msg']}") from error

    if layer := take("transformer_layer_config", dict):  # speculators
        values = {"norm_before_residual": True} | values | {"model_type": None} | layer
    nested = take("eagle_config", dict)
    values |= {f"eagle_config.{key}" if f"eagle_config.{key}" in _TAP_KEYS else key: nested[key] for key in nested}
    stated = [[tap + shift for tap in take(key, list[int])] for key, shift in _TAP_KEYS.items()]
    rope = take("rope_parameters", dict) | take("rope_scaling", dict)
    if "partial_rotary_factor" in rope:
        values["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    values |= {"feature_layers": next(filter(None, stated), None), "rope_parameters": rope}
    return {key: value for key, value in values.items() if value is not None}
