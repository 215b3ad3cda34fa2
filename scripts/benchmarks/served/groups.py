"""The servers of the served cases, and which of them fit on the GPU together."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.errors import SetupError
from draftline.textfiles import read_json
from scripts.benchmarks.shapes import LARGE, SMALL

CONTEXT = 131072
"""The 8B shape's `max_position_embeddings`."""
_BATCH = 128


@dataclass(frozen=True)
class Group:
    """Servers of one model and one pool size, which are timed against each other."""

    title: str
    model: str
    pool_gib: float
    other_gib: float
    """What a server takes beside its pool: weights, graphs, activations and its processes' CUDA contexts."""
    context: int = 32768
    can_draft: bool = False
    """With random weights: whether a request may ask for drafts. They are n-grams, which cost next to nothing."""
    has_adapters: bool = False

    @property
    def has_random_weights(self) -> bool:
        return self.model == "large"

    def draftline_settings(self, folder: Path) -> dict[str, Any]:
        settings = {"model": folder, "engine.kv_cache_gib": self.pool_gib, "engine.max_batch_size": _BATCH}
        settings["engine.max_context"] = self._context(folder)
        # Random weights are seeded by their names, so every such server has the same model.
        if self.has_random_weights:
            settings |= {"engine.random_weights": True, "draft": "ngram" if self.can_draft else "none"}
        return settings | ({"speculation.num_draft_tokens": 0} if self.can_draft else {})

    def vllm_flags(self, folder: Path) -> list[str]:
        return [
            f"--model={folder}",
            f"--max-model-len={self._context(folder)}",
            f"--max-num-seqs={_BATCH}",
            f"--kv-cache-memory-bytes={int(self.pool_gib * 2**30)}",
            *(["--load-format=dummy"] if self.has_random_weights else []),
        ]

    def _context(self, folder: Path) -> int:
        return min(self.context, text_config(folder)["max_position_embeddings"])


GROUPS = {
    "large": Group(LARGE, "large", pool_gib=14, other_gib=18),
    "half": Group(f"{LARGE}, half pool", "large", pool_gib=6, other_gib=18),
    "long": Group(f"{LARGE}, long context", "large", pool_gib=17, other_gib=18, context=CONTEXT, can_draft=True),
    "wide": Group(f"{LARGE}, many long contexts", "large", pool_gib=32, other_gib=18),
    "drafts": Group(f"{LARGE}, drafts", "large", pool_gib=2, other_gib=18, context=4096, can_draft=True),
    "lora": Group(f"{LARGE}, adapters", "large", pool_gib=6, other_gib=21, has_adapters=True),
    "small": Group(SMALL, "small", pool_gib=3, other_gib=6),
}


def text_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = read_json(folder / "config.json")
    return config.get("text_config", config)


def plan_waves(server_counts: Mapping[str, int], room_gib: float) -> list[list[str]]:
    """Each wave's groups run side by side. Starting takes minutes, so there are as few waves as will fit."""
    needs = {name: count * (GROUPS[name].pool_gib + GROUPS[name].other_gib) for name, count in server_counts.items()}
    waves: list[list[str]] = []
    for name, need in needs.items():
        if need > room_gib:
            raise SetupError(
                f"{server_counts[name]} servers of {GROUPS[name].title} need about {need:.0f} GiB, but there are "
                f"{room_gib:.0f}; leave out a server or a model, or raise --gpu-gib"
            )
        if wave := next((wave for wave in waves if sum(needs[other] for other in wave) + need <= room_gib), None):
            wave.append(name)
        else:
            waves.append([name])
    return waves
