"""Draws examples/sample.png, the picture that `make run` asks about."""

from pathlib import Path

from PIL import Image, ImageDraw

SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "sample.png"
_WIDTH, _HEIGHT, _HORIZON = 1536, 1152, 680
_SHRINK = 2  # Pillow draws no smooth edges; shrinking makes them.


def draw_sample() -> Image.Image:
    image = Image.new("RGB", (_WIDTH, _HEIGHT))
    pen = ImageDraw.Draw(image)
    for part in (_sky, _land, _house, _tree, _boat):
        part(pen)
    return image.reduce(_SHRINK)


def _sky(pen: ImageDraw.ImageDraw) -> None:
    for y in range(_HORIZON):
        pen.line([0, y, _WIDTH, y], (110 + y // 7, 180 + y // 12, 245))
    pen.circle((1290, 190), 105, "#ffd428")
    for left, top in ((170, 170), (760, 120)):
        for x, y, radius in ((0, 20, 48), (70, 0, 68), (145, 18, 52)):
            pen.circle((left + x, top + y), radius, "white")


def _land(pen: ImageDraw.ImageDraw) -> None:
    pen.rectangle([0, _HORIZON, _WIDTH, _HEIGHT], "#2474c4")
    for x, y in ((1080, 1040), (1330, 980), (1400, 760), (900, 730), (1240, 1100)):
        pen.arc([x, y, x + 90, y + 36], 20, 160, "#bfe0ff", 6)
    pen.ellipse([-620, 620, 940, 1500], "#55aa48")


def _house(pen: ImageDraw.ImageDraw) -> None:
    pen.rectangle([590, 400, 640, 520], "#6b4a3a")
    pen.rectangle([320, 570, 700, 870], "#cf3430")
    pen.polygon([280, 575, 510, 380, 740, 575], "#3d3a40")
    pen.rectangle([470, 710, 555, 870], "#f4ead5")
    for left in (355, 590):
        pen.rectangle([left, 630, left + 78, 715], "#cfeaff", "white", 7)
        pen.line([left + 39, 630, left + 39, 715], "white", 6)


def _tree(pen: ImageDraw.ImageDraw) -> None:
    pen.rectangle([125, 640, 170, 900], "#70482a")
    for x, y, radius in ((147, 520, 95), (85, 610, 75), (210, 610, 75)):
        pen.circle((x, y), radius, "#21722f")


def _boat(pen: ImageDraw.ImageDraw) -> None:
    pen.polygon([1000, 850, 1340, 850, 1280, 925, 1055, 925], "#7c4a22")
    pen.line([1170, 510, 1170, 850], "#40280f", 10)
    pen.polygon([1182, 520, 1182, 830, 1335, 830], "white")
    pen.polygon([1158, 580, 1158, 830, 1030, 830], "white")


if __name__ == "__main__":
    draw_sample().save(SAMPLE, optimize=True)
