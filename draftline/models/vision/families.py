"""Picks the adapter for a checkpoint."""

from draftline.config import Settings
from draftline.errors import InvalidRequest, SetupError
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.family import Family
from draftline.models.vision.idefics3 import Idefics3

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
}
"""By `model_type` in `config.json`."""


def find_family(settings: Settings) -> Family | None:
    """None for a model that takes no images."""
    if not settings.vision.enabled:
        return None
    checkpoint = Checkpoint(settings.model)
    model_type = checkpoint.config.get("model_type", "")
    if model_type in FAMILIES:
        return FAMILIES[model_type](settings, checkpoint)
    if "vision_config" in checkpoint.config:
        raise SetupError(
            f"{settings.model} is a {model_type} model, whose images Draftline cannot read (it knows "
            f"{', '.join(FAMILIES)}); set vision.enabled = false to serve its text and embeddings, or vision.tower"
        )
    return None


def require_family(family: Family | None, settings: Settings) -> Family:
    if family is None:
        raise InvalidRequest(f"an image came, but {settings.model} is served as a text-only model")
    return family
