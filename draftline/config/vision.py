"""The `[vision]` table: a model's own vision parts need none of it."""

from typing import Annotated, Any, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from draftline.config.section import Location, Section, keywords_or_location

BUILT_IN_PROJECTORS = ("linear", "mlp", "pixel_shuffle")
_HALVES = (0.5, 0.5, 0.5)


class VisionSettings(Section):
    enabled: bool = True
    """False serves only a checkpoint's language model, whatever its family."""
    feature_cache_mib: NonNegativeInt = 512
    """Memory for the features of images seen before."""
    chat_template: Location | None = None
    """A Jinja file to use instead of the model's chat template."""

    tower: Location | None = None
    """A transformers folder or hub id, `timm:NAME`, `module:factory` or an `.onnx` file."""
    tower_options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Keyword arguments for the tower's factory, or for timm."""
    tower_weights: Location | None = None
    """A weights file for the tower. Unset takes the checkpoint's `vision_tower` keys, if it has any."""
    feature_layer: int | None = None
    """Which of a transformers tower's hidden states to project. Unset takes its output."""
    drop_tokens: NonNegativeInt | None = None
    """Class and register tokens to drop from the tower's output. Unset keeps the patches alone."""

    projector: Annotated[Location | None, keywords_or_location(BUILT_IN_PROJECTORS)] = None
    """`linear`, `mlp`, `pixel_shuffle`, `module:factory` or an `.onnx` file."""
    projector_options: dict[str, Any] = {}  # noqa: RUF012
    """Keyword arguments for the projector's factory."""
    projector_weights: Location | None = None
    """A weights file for the projector. Unset takes the checkpoint's `mm_projector` keys, if it has any."""
    shuffle_factor: PositiveInt = 2
    """`pixel_shuffle` joins squares of this many patches a side."""

    image_rows: PositiveInt | None = None
    """Rows that the projector gives for one image. Needed unless both parts are of a built-in kind."""
    input_size: PositiveInt | None = None
    """Edge of the square that the tower takes. Unset uses the tower's own preprocessing."""
    image_mean: tuple[float, float, float] = _HALVES
    """With `input_size`: subtracted from each channel, on a scale of 0 to 1."""
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = _HALVES
    """With `input_size`: each channel is divided by it."""

    encoder_model: str | None = None
    """A Triton model to call instead of `vision_encoder`, with the same tensors."""
    projector_model: str | None = None
    """A Triton model to call instead of `projector`, with the same tensors."""

    @model_validator(mode="after")
    def _normalising_needs_a_size(self) -> Self:
        if self.input_size is None and (self.image_mean, self.image_std) != (_HALVES, _HALVES):
            raise ValueError("image_mean and image_std take effect only with input_size; set it too")
        return self
