"""Reads the `config.json` of an EAGLE or EAGLE-3 head, in the dialect of any trainer."""

from typing import Any

from draftline.models.heads.layer_config import LayerConfig, flattened

_ANGELSLIM_SECTIONS = [24, 20, 20]


class EagleConfig(LayerConfig):
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @property
    def is_angelslim_vlm(self) -> bool:
        """Its trainer interleaves any multimodal RoPE, and embeds an image's placeholder rather than its rows."""
        is_multimodal = "mrope_section" in self.rope_parameters or self._rope_type == "mrope"
        is_marked = getattr(self, "modal_type", None) == "VLM"
        return is_marked or (is_multimodal and "Eagle3LlamaForCausalLM" in self.architectures)

    def _axes(self, stated: dict[str, Any]) -> dict[str, Any]:
        if self.is_angelslim_vlm and (self._rope_type == "mrope" or stated.get("mrope_interleaved")):
            return {"mrope_section": _ANGELSLIM_SECTIONS} | stated | {"mrope_interleaved": True}
        return stated


def read_eagle_config(name: str, stored: dict[str, Any]) -> EagleConfig:
    defaults = {"norm_before_residual": True} if stored.get("transformer_layer_config") else {}  # speculators
    return EagleConfig.read(name, flattened(name, defaults | stored, "eagle_config"))
