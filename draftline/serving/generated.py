"""The checked-in files that follow from the tensor table and the settings. Run it to rewrite them."""

from pathlib import Path

from draftline.serving.catalog import MODELS
from draftline.serving.model_configs import render_config

CHECKOUT = Path(__file__).resolve().parents[2]


def generated_files() -> dict[Path, str]:
    return {
        CHECKOUT / "model_repository" / name / "config.pbtxt": render_config(model) for name, model in MODELS.items()
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
