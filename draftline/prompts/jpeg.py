"""Tells a JPEG that lacks only its end marker from one that lacks pixels."""

import io
import re

from PIL import Image

_END_MARKER = b"\xff\xd9"
_FILLERS = (b"\x00" * 16, b"\xaa" * 16)
"""Longer than the decoder reads ahead."""
_LAST_SCAN = re.compile(rb"\xff\xda\x00\x08\x01..[\x01-\x3f]\x3f[\x00\x10]", re.DOTALL)
"""Starts the progressive scan that brings the last bit of a channel's last coefficient."""


def read_unended_jpeg(file: bytes) -> Image.Image:
    """The decoder makes up whatever is missing, so the picture is whole only if what follows it changes nothing."""
    cut_off = OSError("it is cut off before its last pixels")
    data = file.removesuffix(_END_MARKER[:1])
    header = Image.open(io.BytesIO(file), formats=["JPEG"])
    is_progressive = "progressive" in header.info
    if is_progressive and len(_LAST_SCAN.findall(data)) < len(header.getbands()):
        raise cut_off
    ending = _END_MARKER if is_progressive else b""  # Only a progressive picture waits for it.
    first, second = (Image.open(io.BytesIO(data + filler + ending), formats=["JPEG"]) for filler in _FILLERS)
    try:
        is_whole = first.tobytes() == second.tobytes()
    except OSError as error:
        raise cut_off from error
    if not is_whole:
        raise cut_off
    return first
