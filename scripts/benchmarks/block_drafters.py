"""What a block drafter's round costs beside a plain step: `python -m scripts.benchmarks.block_drafters`.

The 8B shape at batch 1, colocated, with random weights, which say nothing of acceptance.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file

from draftline.config import Settings, load_settings
from draftline.engine.engine import Engine
from draftline.engine.placement import Colocated
from draftline.models.checkpoint import locate_configs
from scripts.benchmarks.checkpoints import write_shape
from scripts.benchmarks.in_process import answer_all
from scripts.benchmarks.shapes import LLAMA_8B

DRAFTS, LAYERS, PROMPT_TOKENS, ANSWER_TOKENS, RUNS = 7, 5, 512, 33, 5
DESIGNS: dict[str, dict[str, Any]] = {
    "DFlash": {},
    "DSpark": {"sample_from_anchor": True, "markov_rank": 256},
    "DFlash 2": {"conv_kernel_size": 2, "selector_rank": 256},
}


def write_block_shape(folder: Path, shape: dict[str, Any], design: dict[str, Any]) -> Path:
    """Its layers are as large as the target's, and it drafts from the whole vocabulary."""
    taps = np.linspace(0, shape["num_hidden_layers"] - 2, LAYERS, dtype=int).tolist()
    own = {"block_size": DRAFTS + 1, "mask_token_id": 0, "target_layer_ids": taps} | design
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": LAYERS, "dflash_config": own}))
    save_file({}, folder / "model.safetensors")
    return folder


def engines(shape: dict[str, Any], root: Path) -> Iterator[tuple[str, Engine]]:
    """One after another, on one copy of the target."""
    target, decoder = write_shape(root / "target", shape, locate_configs(Settings().model)), None
    small = {"max_batch_size": 1, "max_batch_tokens": 128, "max_context": 1024, "kv_cache_gib": 0.25}
    values: dict[str, Any] = {f"engine.{name}": value for name, value in (small | {"random_weights": True}).items()}
    values |= {"model": str(target), "speculation.num_draft_tokens": DRAFTS}
    for name, design in DESIGNS.items():
        settings = load_settings(None, values | {"draft": str(write_block_shape(root / name, shape, design))})
        placement = Colocated(settings, decoder)
        with Engine(settings, placement) as engine:
            yield name, engine
        decoder = placement.decoder


def round_milliseconds(engine: Engine, drafts: int) -> float:
    [updates] = answer_all(engine, [list(range(PROMPT_TOKENS))], ANSWER_TOKENS, num_draft_tokens=drafts)
    usage = updates[-1].usage
    assert usage
    return (usage.last_token_ns - usage.first_token_ns) / usage.rounds / 1e6


def main() -> None:
    print(f"| Drafter | Plain step, ms | Round of {DRAFTS} drafts, ms | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for name, engine in engines(LLAMA_8B, Path(root)):
            runs = [[round_milliseconds(engine, drafts) for drafts in (0, DRAFTS)] for _ in range(RUNS)]
            plain, drafted = np.median(runs, axis=0)
            print(f"| {name} | {plain:.2f} | {drafted:.2f} | {drafted / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
