"""Reads the Dockerfile, so that tests run the image's own commands."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def instructions(name):
    """The arguments of each such instruction: a list if it ends in one, else its text."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    found = re.findall(rf"^{name} +(.*)$", text, re.MULTILINE)
    return [json.loads(line[line.index("[") :]) if line.endswith("]") else line for line in found]
