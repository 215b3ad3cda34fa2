"""One adapter for each family of vision-language models, and the choice among them."""

import logging

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.families.composed import Composed
from draftline.models.vision.families.gemma import Gemma3, Gemma4
from draftline.models.vision.families.idefics3 import Idefics3
from draftline.models.vision.families.internvl import InternVL
from draftline.models.vision.families.internvl_original import OriginalInternVL
from draftline.models.vision.families.llava import Llava
from draftline.models.vision.families.llava_next import LlavaNext
from draftline.models.vision.families.llava_original import OriginalLlava
from draftline.models.vision.families.qwen_vl import QwenVL
from draftline.models.vision.family import Family
from draftline.models.vision.towers import is_transformers_tower

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "llava": Llava,
    "llava_next": LlavaNext,
    "internvl": InternVL,
    "internvl_chat": OriginalInternVL,
    "qwen2_vl": QwenVL,
    "qwen2_5_vl": QwenVL,
    "qwen3_vl": QwenVL,
    "qwen3_vl_moe": QwenVL,
    "qwen3_5": QwenVL,
    "qwen3_5_moe": QwenVL,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}
"""By `model_type` in `config.json`."""


def find_family(settings: Settings) -> Family | None:
    """None for a model that takes no images."""
    return family_of(settings, Checkpoint(settings.model))


def family_of(settings: Settings, checkpoint: Checkpoint) -> Family | None:
    vision = settings.vision
    if not vision.enabled:
        return None
    model_type = checkpoint.config.get("model_type", "")
    has_vision_config = "vision_config" in checkpoint.config
    if checkpoint.config.get("mm_vision_tower") and not has_vision_config:
        return OriginalLlava(settings, checkpoint)
    if model_type in FAMILIES:
        family = FAMILIES[model_type]
        if (vision.tower or vision.projector) and not family.is_tiled:
            raise SetupError(
                f"vision.tower and vision.projector take square tiles, which {model_type} does not use; "
                "replace its parts with vision.encoder_model and vision.projector_model"
            )
        return family(settings, checkpoint)
    if vision.tower or vision.encoder_model or vision.projector or vision.projector_model:
        return Composed(settings, checkpoint)
    if has_vision_config or (model_type == "qwen" and "visual" in checkpoint.config):  # Or the first Qwen-VL.
        raise SetupError(
            f"Draftline cannot read images for {model_type}, only for {', '.join(FAMILIES)}; "
            "set vision.enabled = false to serve its text and embeddings, or set vision.tower"
        )
    return None


def warn_of_idle_settings(settings: Settings, family: Family | None) -> None:
    """Many of `[vision]` describe a part of one's own, and do nothing to a family's."""
    vision = family.vision if family else settings.vision
    tower, projector = vision.tower or "", vision.projector or ""
    has_effect = {
        "tower_options": ":" in tower,
        "tower_weights": tower and not tower.endswith(".onnx"),
        "feature_layer": is_transformers_tower(vision),
        "drop_tokens": tower,
        "projector_options": ":" in projector,
        "projector_weights": projector and not projector.endswith(".onnx"),
        "shuffle_factor": projector == "pixel_shuffle",
        "image_rows": isinstance(family, Composed),
        "input_size": isinstance(family, Composed),
    }
    for name in settings.vision.model_dump(exclude_defaults=True):
        if not has_effect.get(name, True):
            logging.getLogger(__name__).warning("vision.%s has no effect on this model's tower and projector", name)


def require_family(family: Family | None, settings: Settings) -> Family:
    if family is None:
        raise InvalidRequest(f"an image came, but {settings.model} is served as a text-only model")
    return family
