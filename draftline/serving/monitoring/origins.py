"""Says at start what runs where, and where each part's weights came from."""

import logging

from draftline.config import Settings
from draftline.devices import draft_device, dtype_name, dtype_on, target_device
from draftline.drafters.choice import DrafterChoice
from draftline.models.checkpoint import Checkpoint, locate
from draftline.models.vision.families import find_family
from draftline.models.vision.family import Family
from draftline.models.vision.weights import names_with

log = logging.getLogger(__name__)


def log_origins(settings: Settings, choice: DrafterChoice) -> None:
    device = target_device(settings)
    dtype = dtype_name(dtype_on(device, settings))
    checkpoint = Checkpoint(settings.model)
    origin = _weights(settings, checkpoint)
    if checkpoint.scheme or settings.quantize:
        origin += f", in {checkpoint.scheme}" if checkpoint.scheme else ", rounded to FP8"
    log.info("target: %s on %s in %s; %s", settings.model, device, dtype, origin)
    log.info("drafter: %s", _drafter(settings, choice))
    if family := find_family(settings):
        vision = family.vision
        tower = _vision_part(family, vision.encoder_model, vision.tower, vision.tower_weights, "vision_tower")
        projector = _vision_part(
            family, vision.projector_model, vision.projector, vision.projector_weights, "mm_projector"
        )
        log.info("vision tower: %s", tower)
        log.info("projector: %s", projector)
    if settings.engine.random_weights:
        log.warning("the weights are random (engine.random_weights), so the answers mean nothing")


def _drafter(settings: Settings, choice: DrafterChoice) -> str:
    word = settings.draft
    if word == "auto":
        word = f"{'mtp' if choice.head else choice.kind} (chosen by --draft auto)"
    if part := choice.head or choice.model or choice.assistant:
        return f"{word} on {draft_device(settings)}; {_weights(settings, part.checkpoint)}"
    return word


def _weights(settings: Settings, checkpoint: Checkpoint) -> str:
    return "random weights" if settings.engine.random_weights else f"weights from {checkpoint.folder}"


def _vision_part(family: Family, triton_model: str | None, custom: str | None, file: str | None, keys: str) -> str:
    """`keys` marks a custom part's tensors in the target's checkpoint."""
    if triton_model:
        return f"the Triton model {triton_model}"
    if custom is None:
        return f"the model's own on {family.device}; weights from {family.checkpoint.folder}"
    if custom.endswith(".onnx"):
        return f"{custom}, which holds its weights"
    if file:
        origin = file
    elif names_with(family.checkpoint, keys):
        origin = f"the {keys} keys in {family.checkpoint.folder}"
    elif ":" in custom:
        origin = "timm" if custom.startswith("timm:") else "its factory"
    else:
        origin = str(locate(custom))
    return f"{custom} on {family.device}; weights from {origin}"
