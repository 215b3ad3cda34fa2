"""Tells a JPEG that lacks only its end marker from one that lacks pixels."""

import io
import re

from PIL import Image

_END_MARKER = b"\xff\xd9"
_FILLERS = (b"\x00" * 16, b"\xaa" * 16)
"""Longer than the decoder reads ahead."""
_RESTART_MARKERS = [[bytes([0xFF, 0xD0 + (first + step) % 8]) for step in range(8)] for first in (0, 4)]
"""Two cycles, half a turn apart: whichever marker the decoder awaits, it resumes within one of them."""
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
    endings = list(_FILLERS)
    if is_progressive:  # Only such a picture waits for the end marker, and skips filler on its way to any marker.
        pairs = zip(_FILLERS, _RESTART_MARKERS, strict=True)
        endings = [filler + filler.join([*restarts, _END_MARKER]) for filler, restarts in pairs]
    first, second = (Image.open(io.BytesIO(data + ending), formats=["JPEG"]) for ending in endings)
    try:
        is_whole = first.tobytes() == second.tobytes()
    except OSError as error:
        raise cut_off from error
    if not is_whole:
        raise cut_off
    return first
