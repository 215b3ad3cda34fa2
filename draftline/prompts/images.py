"""Reads image files, as people have them, into upright RGB."""

import base64
import binascii
import io
import math
import re
from functools import cache
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from draftline.config.limits import Limits
from draftline.errors import InvalidRequest
from draftline.prompts.jpeg import read_unended_jpeg

MAX_ASPECT_RATIO = 200
"""Longer strips are squeezed to this. Resizing one by its short edge would take gigabytes."""

# Pillow knows many more, some of which run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64_START = re.compile(rb"[A-Za-z0-9+/=_\s-]+")
_URL = re.compile(rb"\s*[a-z]+://", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")

# Editors and image generators put megabytes into one chunk. Pillow's cap on all of a file's text remains.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def read_image(data: bytes, name: str, limits: Limits) -> Image.Image:
    """`data` is a file, its base64 or a data URL. An animation gives its first frame."""
    file = file_bytes(data, name, limits)
    if Image.MAX_IMAGE_PIXELS and limits.max_image_pixels > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = limits.max_image_pixels  # Pillow's own limit must not undercut ours.
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=readable_formats())
        check_pixel_count(image.width, image.height, name, limits)
        return _to_rgb(_upright(_decoded(image, file)))
    except InvalidRequest:
        raise
    except Image.DecompressionBombError as error:
        raise InvalidRequest(
            f"{name} is above limits.max_image_pixels ({limits.max_image_pixels}): {str(error).split(' exceeds')[0]}"
        ) from error
    except UnidentifiedImageError as error:
        raise InvalidRequest(
            f"{name} must be a {', '.join(readable_formats())} file, raw or in base64; "
            f"got {len(data)} bytes starting with {data[:16]!r}"
        ) from error
    except Exception as error:  # Decoders report damage with errors of many kinds.
        if "MAX_TEXT" in str(error):
            cap = PngImagePlugin.MAX_TEXT_MEMORY // 2**20
            raise InvalidRequest(f"{name} has more than {cap} MiB of metadata; save it without") from error
        raise InvalidRequest(f"{name} is a damaged or incomplete image file: {error}") from error


def check_pixel_count(width: int, height: int, name: str, limits: Limits) -> None:
    if width * height > limits.max_image_pixels:
        raise InvalidRequest(
            f"{name} has {width}x{height} pixels, above limits.max_image_pixels ({limits.max_image_pixels})"
        )


def squeeze_strip(image: Image.Image) -> Image.Image:
    width, height = image.size
    factors = (math.ceil(width / (height * MAX_ASPECT_RATIO)), math.ceil(height / (width * MAX_ASPECT_RATIO)))
    return image if factors == (1, 1) else image.reduce(factors)


@cache
def readable_formats() -> tuple[str, ...]:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        pass  # HEIF then drops out of the formats that the error lists.
    else:
        register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def file_bytes(data: bytes, name: str, limits: Limits) -> bytes:
    if _URL.match(data):
        raise InvalidRequest(f"{name} must be a file's bytes or a data URL; the server does not fetch URLs")
    data_url = _DATA_URL.match(data)
    # Every format that we read has a byte outside base64's alphabet early in its header.
    is_text = data_url or _BASE64_START.fullmatch(data[:64])
    size = len(data) * 3 // 4 if is_text else len(data)
    if size > limits.max_image_bytes:
        raise InvalidRequest(f"{name} has {size} bytes, above limits.max_image_bytes ({limits.max_image_bytes})")
    if not is_text:
        return data
    text = unquote_to_bytes(data[data_url.end() :]) if data_url else data
    try:
        return base64.b64decode(text.translate(_FROM_URL_SAFE) + b"==")
    except binascii.Error as error:
        raise InvalidRequest(f"{name} must be an image file or its base64, got invalid base64: {error}") from error


def _decoded(image: Image.Image, file: bytes) -> Image.Image:
    try:
        image.load()
    except OSError as error:
        if isinstance(image, JpegImagePlugin.JpegImageFile) and "truncated" in str(error):
            return read_unended_jpeg(file)
        raise
    return image


def _upright(image: Image.Image) -> Image.Image:
    try:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return image if is_upright else ImageOps.exif_transpose(image)  # Which would copy it.
    except Exception:  # Cameras and editors write broken EXIF beside good pixels; viewers show those as stored.
        return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # 32-bit files do not say what white is; take the smallest usual scale that holds their values.
    scales = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((scale for scale in scales if values.max() <= scale), values.max())
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
