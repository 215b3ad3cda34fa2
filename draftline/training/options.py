"""What `train-head` is asked to do, one record for each phase."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class GenerationOptions:
    prompts: Path
    images: tuple[Path, ...]
    folder: Path
    answers: int | None
    seconds: float | None
    max_answer_tokens: int
    batch_size: int
    workers: int
    scenes: int
    image_share: float
    image_size: int | None
    full_size_share: float
    seed: int


@dataclass(frozen=True)
class HeadOptions:
    modules: int
    intermediate_size: int
    feature_layers: tuple[int, ...]
    draft_vocab: int
    block_size: int | None = None
    layers: int | None = None
    """These two are a block drafter's."""


@dataclass(frozen=True)
class TrainingOptions:
    output: Path
    unroll: int
    drafts: int
    epochs: float | None
    seconds: float | None
    batch_tokens: int
    learning_rate: float
    label_temperature: float
    cache_gib: float | None
    report_seconds: float
    seed: int
