"""Checks a request's prompt inputs against the model and the limits."""

import torch

from draftline.config import Settings
from draftline.devices import dtype_name, dtype_on, target_device
from draftline.errors import InvalidRequest
from draftline.models.decoder import served_context
from draftline.models.language import LanguageCheckpoint
from draftline.prompts.images import check_pixel_count
from draftline.prompts.inputs import PromptInput
from draftline.prompts.prompt import NO_ID


class InputChecks:
    """Methods that take a tensor return it as the engine wants it: on the CPU, floats in the model's dtype."""

    def __init__(self, settings: Settings) -> None:
        language = LanguageCheckpoint(settings.model)
        self.limits = settings.limits
        self.model = settings.model
        self.hidden_size = language.hidden_size
        self.vocab_size = language.vocab_size
        self.dtype = dtype_on(target_device(settings), settings)
        config = language.config
        self.context = served_context(config, settings.engine.max_context)
        self._layer_count = config.num_hidden_layers
        self._has_multimodal_rope = "mrope_section" in (getattr(config, "rope_parameters", None) or {})

    def sources(self, given: PromptInput) -> None:
        """That the inputs make one prompt between them, and that text and images are within the limits."""
        sources = _present(given, "text", "messages") + _present(given, "input_embeds", "input_ids")[:1]
        if len(sources) != 1:
            raise InvalidRequest(
                "send exactly one of text_input, messages and input_ids/input_embeds, got "
                + (" and ".join(sources) or "none")
            )
        visuals = _present(given, "images", "image_pixels", "pixel_values", "image_features")
        if len(visuals) > 1:
            raise InvalidRequest(f"send images in one form only, got {' and '.join(visuals)}")
        fused = visuals + _present(given, "prompt_embedding_table", "text_weights", "feature_weights")
        if given.input_embeds is not None and fused:
            raise InvalidRequest(f"input_embeds holds the final rows and cannot be combined with {fused[0]}")
        if given.layer_embeds is not None and given.input_embeds is None:
            raise InvalidRequest("layer_embeds must come with input_embeds, got none")
        text = given.text or given.messages or ""
        if (size := len(text.encode(errors="replace"))) > self.limits.max_prompt_bytes:
            raise InvalidRequest(
                f"{sources[0]} has {size} bytes, above limits.max_prompt_bytes ({self.limits.max_prompt_bytes})"
            )
        self.pictures(given)

    def length(self, length: int) -> None:
        if length == 0:
            raise InvalidRequest("the prompt must have at least 1 token, got 0")
        if length > self.context:
            raise InvalidRequest(f"the prompt has {length} tokens, but the context holds {self.context}")

    def ids(self, ids: torch.Tensor, table_rows: int = 0, length: int | str = "L") -> torch.Tensor:
        check_shape(ids, "input_ids", length)
        self.length(len(ids))
        return check_range(ids, "input_ids", NO_ID, self.vocab_size + table_rows)

    def rows(self, rows: torch.Tensor, name: str, *leading: int | str) -> torch.Tensor:
        check_shape(rows, name, *leading, self.hidden_size)
        self.size(rows, name)
        return check_finite(rows, name, self.dtype).cpu()

    def size(self, tensor: torch.Tensor, name: str) -> None:
        if tensor.nbytes > self.limits.max_embedding_bytes:
            raise InvalidRequest(
                f"{name} has {tensor.nbytes} bytes, "
                f"above limits.max_embedding_bytes ({self.limits.max_embedding_bytes})"
            )

    def layer_rows(self, rows: torch.Tensor, name: str, length: int) -> torch.Tensor:
        rows = self.rows(rows, name, "n", length)
        if len(rows) > self._layer_count:
            raise InvalidRequest(f"{name} may cover at most {self._layer_count} layers, got {len(rows)}")
        return rows

    def positions(self, positions: torch.Tensor, length: int) -> torch.Tensor:
        if not self._has_multimodal_rope:
            raise InvalidRequest(f"position_ids is for models with multimodal RoPE, and {self.model} has none")
        check_shape(positions, "position_ids", 3, length)
        return check_range(positions, "position_ids", 0, self.context)

    def pictures(self, given: PromptInput) -> None:
        count = len(given.pictures)
        if count > self.limits.max_images:
            raise InvalidRequest(f"{count} images came, above limits.max_images ({self.limits.max_images})")
        if count and (pixels := given.image_pixels) is given.pictures and pixels is not None:
            check_shape(pixels, "image_pixels", "n", "h", "w", 3)
            if pixels.dtype != torch.uint8:
                raise InvalidRequest(f"image_pixels must be uint8, got {dtype_name(pixels.dtype)}")
            check_pixel_count(pixels.shape[2], pixels.shape[1], "image_pixels", self.limits)
        if count and (values := given.pixel_values) is given.pictures and values is not None:
            check_shape(values, "pixel_values", "n", 3, "h", "w")
            check_pixel_count(values.shape[3], values.shape[2], "pixel_values", self.limits)
            check_finite(values, "pixel_values", self.dtype)


def check_shape(tensor: torch.Tensor, name: str, *shape: int | str) -> None:
    """A letter in `shape` stands for any size but 0."""
    fits = tensor.ndim == len(shape) and all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits:
        raise InvalidRequest(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")


def check_range(values: torch.Tensor, name: str, low: int, end: int) -> torch.Tensor:
    if values.is_floating_point() or values.dtype == torch.bool:
        raise InvalidRequest(f"{name} must hold integers, got {dtype_name(values.dtype)}")
    values = values.to("cpu", torch.int64)
    if (array := values.numpy()).min() < low or array.max() >= end:
        outside = (values < low) | (values >= end)
        raise InvalidRequest(f"{name} must lie between {low} and {end - 1}, got {_first(values, outside)}")
    return values


def check_finite(values: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
    """Converts to `dtype` first, since a value too large for it would reach the model as infinity."""
    if not values.is_floating_point():
        raise InvalidRequest(f"{name} must hold floats, got {dtype_name(values.dtype)}")
    converted = values.detach().to(dtype)
    # The extremes show any NaN or infinity, in one pass and with no mask as large as the input.
    if not all(extreme.isfinite() for extreme in converted.aminmax()):
        found = _first(values, ~converted.isfinite())
        raise InvalidRequest(f"{name} must hold values that are finite in {dtype_name(dtype)}, got {found}")
    return converted


def _first(values: torch.Tensor, wrong: torch.Tensor) -> str:
    index = [int(axis) for axis in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)]
    return f"{values[tuple(index)].item()} at {index}"


def _present(given: PromptInput, *fields: str) -> list[str]:
    """The wire names of the fields that are set. An empty list of images counts as unset."""
    wire_names = {"text": "text_input", "images": "image"}
    lists = ("images", "image_pixels", "pixel_values")
    return [
        wire_names.get(field, field)
        for field in fields
        if (value := getattr(given, field)) is not None and (field not in lists or len(value))
    ]
