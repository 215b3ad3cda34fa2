"""The checked-in files that follow from the tensor table and the settings. Run it to rewrite them."""

import re
from pathlib import Path

from draftline.serving.protocol.catalog import MODELS
from draftline.serving.protocol.model_configs import render_config
from draftline.serving.protocol.reference_tables import tables

_CHECKOUT = Path(__file__).resolve().parents[2]
_PAGES = ("tensors.md", "configuration.md")
_MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def generated_files() -> dict[Path, str]:
    files = {_CHECKOUT / "model_repository" / name / "config.pbtxt": render_config(MODELS[name]) for name in MODELS}
    current = tables()
    for page in (_CHECKOUT / "docs" / name for name in _PAGES):
        files[page] = _MARKED.sub(lambda match: f"{match[1]}{current[match[2]]}\n{match[3]}", page.read_text())
    return files


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
