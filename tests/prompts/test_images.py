"""Every kind of file gives the pixels of its clean twin."""

import base64
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin
from pillow_heif import register_heif_opener

from draftline.config.limits import Limits
from draftline.errors import InvalidRequest
from draftline.prompts.images import read_image
from tests.support.tiny_vision import image_file, picture

NOISE = picture(60, 40)
ORANGE = Image.new("RGB", (64, 48), (250, 130, 20))
ORIENTATION = 0x0112


def read(data, **limits):
    image = read_image(data, "image 1", Limits(**limits))
    assert image.mode == "RGB"
    return np.array(image).astype(int)


def seven(mode, background, ink):
    image = Image.new(mode, (20, 20), background)
    ImageDraw.Draw(image).line([(4, 4), (15, 4), (8, 17)], fill=ink, width=2)
    return image


@pytest.mark.parametrize("file_format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_lossless_formats(file_format):
    np.testing.assert_array_equal(read(image_file(NOISE, file_format, lossless=True)), NOISE)


@pytest.mark.parametrize("file_format", ["JPEG", "GIF", "AVIF", "HEIF"])
def test_lossy_formats(file_format):
    register_heif_opener()
    file = image_file(ORANGE, file_format)
    assert np.abs(read(file) - ORANGE).max() <= 4
    np.testing.assert_array_equal(read(base64.b64encode(file)), read(file))


@pytest.mark.parametrize(
    "wrap",
    [
        base64.b64encode,
        base64.encodebytes,
        lambda file: base64.urlsafe_b64encode(file).rstrip(b"="),
        lambda file: b"data:image/png;base64," + base64.b64encode(file),
        lambda file: b"data:image/png;base64," + quote(base64.b64encode(file), safe="").encode(),
        lambda file: b" DATA:;charset=utf-8;base64," + base64.b64encode(file) + b"\r\n",
    ],
)
def test_base64_and_data_urls(wrap):
    np.testing.assert_array_equal(read(wrap(image_file(NOISE))), NOISE)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "turn", "is_mirrored"),
    [(8, 270, False), (6, 90, False), (3, 180, False), (2, 0, True), (4, 180, True), (5, 90, True), (7, 270, True)],
)
def test_exif_rotation(file_format, orientation, turn, is_mirrored):
    register_heif_opener()
    upright = Image.new("RGB", (96, 64), "white")
    upright.paste("blue", (0, 0, 64, 16))
    stored = (ImageOps.mirror(upright) if is_mirrored else upright).rotate(turn, expand=True)
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    pixels = read(image_file(stored, file_format, exif=exif.tobytes()))
    assert pixels.shape == (64, 96, 3)
    assert np.abs(pixels - upright).mean() < 5


def test_broken_exif_leaves_the_picture_as_stored():
    assert np.abs(read(image_file(ORANGE, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff")) - ORANGE).max() <= 4


def palette_seven(file_format):
    image = seven("P", 0, 1)
    image.putpalette([0, 0, 0, 0, 0, 0])
    return image_file(image, file_format, transparency=0, optimize=False)


@pytest.mark.parametrize(
    "file",
    [
        image_file(seven("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))),
        image_file(seven("LA", (0, 0), (0, 255))),
        image_file(seven("RGB", (1, 2, 3), "black"), transparency=(1, 2, 3)),
        image_file(seven("I;16", 9, 0), transparency=9),
        image_file(seven("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), "WEBP", lossless=True),
        image_file(seven("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), "TIFF"),
        palette_seven("PNG"),
        palette_seven("GIF"),
        image_file(seven("1", 1, 0)),
    ],
    ids=["RGBA", "LA", "RGB key", "16-bit key", "WebP", "TIFF", "palette", "GIF", "1-bit"],
)
def test_transparency_shows_white(file):
    np.testing.assert_array_equal(read(file), seven("RGB", "white", "black"))


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_cmyk_and_grey(file_format):
    assert np.abs(read(image_file(ORANGE.convert("CMYK"), file_format)) - ORANGE).max() <= 4
    grey = ORANGE.convert("L")
    assert np.abs(read(image_file(grey, file_format)) - grey.convert("RGB")).max() <= 1


@pytest.mark.parametrize(
    ("file_format", "dtype", "scale"),
    [("PNG", "<u2", 257), ("TIFF", "<u2", 257), ("TIFF", ">u2", 257), ("TIFF", "<i4", 257), ("TIFF", "<f4", 1 / 255)],
)
def test_deep_grey(file_format, dtype, scale):
    grey = ImageOps.grayscale(NOISE)
    deep = Image.fromarray((np.array(grey).astype(float) * scale).astype(dtype))
    np.testing.assert_array_equal(read(image_file(deep, file_format)), grey.convert("RGB"))


def test_an_animation_gives_its_first_frame():
    file = image_file(ORANGE, "GIF", save_all=True, append_images=[Image.new("RGB", ORANGE.size, "blue")])
    np.testing.assert_array_equal(read(file), ORANGE)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "got 0 bytes"),
        (b"%PDF-1.7 ...", r"must be a JPEG, PNG, .* starting with b'%PDF"),
        (b"photo.png", "must be a JPEG"),
        (b"AAAAA", "invalid base64"),
        (b"https://example.invalid/cat.png", "does not fetch URLs"),
        (image_file(NOISE)[:2000], "damaged or incomplete"),
        (image_file(NOISE, "JPEG")[:1500], "damaged or incomplete"),
        (image_file(NOISE, "EPS"), "must be a JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_named(data, message):
    with pytest.raises(InvalidRequest, match=f"image 1 .*{message}"):
        read(data)


def test_limits_apply_to_the_file_and_before_decoding():
    file = image_file(NOISE)
    assert read(base64.b64encode(file), max_image_bytes=len(file) + 2, max_image_pixels=2400).shape == (40, 60, 3)
    with pytest.raises(InvalidRequest, match=rf"{len(file)} bytes, above limits\.max_image_bytes \(100\)"):
        read(file, max_image_bytes=100)
    with pytest.raises(InvalidRequest, match=r"60x40 pixels, above limits\.max_image_pixels \(2399\)"):
        read(file[:100], max_image_pixels=2399)


def test_a_header_that_claims_a_huge_picture_is_refused():
    file = bytearray(image_file(NOISE, "BMP"))
    file[18:26] = (60_000).to_bytes(4, "little") * 2
    with pytest.raises(InvalidRequest, match=r"max_image_pixels.*3600000000"):
        read(bytes(file))


@pytest.mark.parametrize("kind", ["zTXt", "iTXt", "iCCP"])
def test_a_png_may_hold_much_metadata_up_to_a_cap(kind):
    def png(size):
        if kind == "iCCP":
            return image_file(NOISE, icc_profile=bytes(size))
        info = PngImagePlugin.PngInfo()
        (info.add_text if kind == "zTXt" else info.add_itxt)("workflow", "x" * size, zip=True)
        return image_file(NOISE, pnginfo=info)

    np.testing.assert_array_equal(read(png(2 * 10**6)), NOISE)
    with pytest.raises(InvalidRequest, match="image 1 has more than 64 MiB of metadata"):
        read(png(65 * 2**20))


JPEG_KINDS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_blocks": 1}]
JPEG_KINDS += [{"progressive": True, "restart_marker_blocks": 2}]


@pytest.mark.parametrize("options", JPEG_KINDS, ids=str)
@pytest.mark.parametrize("lost", [1, 2])
def test_a_jpeg_needs_no_end_marker(options, lost):
    for image in (NOISE, ORANGE, NOISE.convert("L"), NOISE.convert("CMYK"), picture(200, 150)):
        file = image_file(image, "JPEG", **options)
        np.testing.assert_array_equal(read(file[:-lost]), read(file))


@pytest.mark.parametrize("options", JPEG_KINDS, ids=str)
def test_a_jpeg_that_lacks_pixels_is_refused_wherever_it_is_cut(options):
    file = image_file(picture(40, 24), "JPEG", **options)
    for end in range(file.index(b"\xff\xda") + 14, len(file) - 4):
        with pytest.raises(InvalidRequest, match="cut off"):
            read(file[:end])
