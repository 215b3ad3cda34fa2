"""Makes many pictures out of few: altered copies, and drawn charts and pages."""

import textwrap
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

_LABELS = (
    "Sales", "Year", "Price", "Count", "Temperature", "Revenue", "Age", "Score", "Population", "Month", "Region",
    "Speed", "Rainfall", "Users", "Cost", "Category", "Growth", "Weight", "Time", "Profit", "Distance", "Share",
)  # fmt: skip
_COLOURS = ("steelblue", "darkorange", "seagreen", "crimson", "slateblue", "teal", "goldenrod", "gray")


def is_graphic(image: Image.Image) -> bool:
    """Charts, pages and screenshots are mostly one light shade, which photos seldom are."""
    shades = np.bincount(np.asarray(image.convert("L")).ravel() // 8, minlength=32)
    return bool(shades[24:].max() > 0.4 * shades.sum())


def altered(image: Image.Image, random: Random) -> Image.Image:
    keeps_text_readable = is_graphic(image)
    least = 0.75 if keeps_text_readable else 0.5
    width, height = (max(1, round(side * random.uniform(least, 1))) for side in image.size)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    if not keeps_text_readable and random.random() < 0.5:
        image = ImageOps.mirror(image)
    if random.random() < 0.15:
        image = Image.merge("RGB", random.sample(image.split(), 3))
    for enhancer in (ImageEnhance.Color, ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(random.uniform(0.8, 1.2))
    return image


def drawn_page(text: str, random: Random) -> Image.Image:
    size = random.randint(11, 20)
    lines = textwrap.wrap(text, 900 // size)[: 380 // size]
    page = Image.new("RGB", (512, max(256, 110 + len(lines) * (size + 4))), "white")
    draw = ImageDraw.Draw(page)
    draw.text((24, 20), " ".join(text.split()[:4]).title(), "black", ImageFont.load_default(size + 6))
    draw.multiline_text((24, 70), "\n".join(lines), "black", ImageFont.load_default(size))
    return page


def drawn_chart(random: Random) -> Image.Image:
    chart = Image.new("RGB", (512, 384), "white")
    draw, font = ImageDraw.Draw(chart), ImageFont.load_default(13)
    count, unit, first_year = random.randint(3, 8), random.choice((1, 2, 5, 10, 20, 100)), random.randint(1990, 2018)
    years = [str(first_year + step) for step in range(count)]
    names = random.choice((years, list("ABCDEFGH"[:count]), [name[:7] for name in random.sample(_LABELS, count)]))
    across, up = random.sample(_LABELS, 2)
    draw.text((180, 8), f"{up} by {across}", "black", ImageFont.load_default(17))
    draw.text((250, 362), across, "black", font)
    draw.text((6, 24), up, "black", font)
    for tick in range(6):
        draw.line((55, 335 - 56 * tick, 500, 335 - 56 * tick), "lightgray" if tick else "black")
        draw.text((20, 328 - 56 * tick), str(tick * unit), "black", font)
    places = [55 + 445 * (step + 0.5) / count for step in range(count)]
    for place, name in zip(places, names, strict=True):
        draw.text((place - 3.5 * len(name), 340), name, "black", font)
    style = random.choice(("bars", "bars", "lines", "dots"))
    for colour in random.sample(_COLOURS, 1 if style == "bars" else random.randint(1, 3)):
        points = [(place, random.uniform(60, 320)) for place in places]
        if style == "lines":
            draw.line(points, colour, 3)
        for x, y in points:
            if style == "bars":
                draw.rectangle((x - 160 / count, y, x + 160 / count, 335), colour)
            else:
                draw.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
    return chart
