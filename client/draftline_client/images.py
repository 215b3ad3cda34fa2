"""Turns the images that a caller names into files or URLs for the server."""

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from draftline_client.errors import InvalidRequestError
from draftline_client.options import Image

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_NEAREST_PNG_MODES = {"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}


def image_values(images: Sequence[Image]) -> dict[str, list[Any]]:
    if not isinstance(images, list | tuple):
        images = [images]
    if not any(map(_is_web_url, images)):
        return {"image": [_image_bytes(image) for image in images]}
    # One tensor keeps the order, so the files beside a URL become URLs too.
    return {"image_url_input": [image if _is_url(image) else _data_url(image) for image in images]}


def _is_web_url(image: Image) -> bool:
    return isinstance(image, str) and image.lower().startswith(("http://", "https://"))


def _is_url(image: Image) -> bool:
    return _is_web_url(image) or (isinstance(image, str) and image.startswith("data:"))


def _data_url(image: Image) -> bytes:
    return b"data:application/octet-stream;base64," + base64.b64encode(_image_bytes(image))


def _image_bytes(image: Image) -> bytes:
    if isinstance(image, str) and _is_url(image):
        return image.encode()
    if isinstance(image, str | os.PathLike):
        name, data = f"image {str(image)[:200]}", _read(image)
    elif isinstance(image, bytes | bytearray | memoryview):
        name, data = "an image", bytes(image)
    elif hasattr(image, "save"):
        return _saved(image)
    else:
        raise InvalidRequestError(f"an image must be bytes, a path, a URL or a PIL image, got {type(image)}")
    if not data:  # The server would take it for a batch's padding, and answer without it.
        raise InvalidRequestError(f"{name} is empty: it has 0 bytes")
    return data


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise InvalidRequestError(
            f"cannot read image {str(path)[:200]}: {getattr(error, 'strerror', error)}"
        ) from error


def _saved(image: Any) -> bytes:
    """Without loss, and with its orientation."""
    file, exif = io.BytesIO(), image.getexif()
    if image.mode.startswith(("I", "F")) and image.mode not in _PNG_MODES:
        image.save(file, "TIFF", exif=exif)
    else:
        if image.mode not in _PNG_MODES:
            image = image.convert(_NEAREST_PNG_MODES.get(image.mode, "RGB"))
        image.save(file, "PNG", compress_level=1, exif=exif)
    return file.getvalue()
