"""What FP8 does to a model's predictions: `python -m scripts.benchmarks.quantisation MODEL DATASET`."""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from draftline.bench.datasets import load_conversations
from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.engine.output import PromptScores
from draftline.engine.request import Returns
from draftline.models.checkpoint import locate
from scripts.benchmarks.in_process import answer_all

_ROUNDINGS = {"weights": {"quantize": "fp8"}, "cache": {"engine.kv_cache_dtype": "fp8"}}
_ROUNDINGS["both"] = _ROUNDINGS["weights"] | _ROUNDINGS["cache"]


def passages(model: str, dataset: Path, count: int, length: int) -> list[list[int]]:
    """The first tokens of rows that have enough, taken evenly from the file."""
    tokenizer = AutoTokenizer.from_pretrained(locate(model))
    rows = [tokenizer.encode(row.turns[0]) for row in load_conversations([dataset], None, None)]
    long = [ids[:length] for ids in rows if len(ids) >= length]
    if len(long) < count:
        raise SystemExit(f"{dataset} has only {len(long)} rows of {length} tokens")
    return [long[number * len(long) // count] for number in range(count)]


def predictions(model: str, rounding: dict[str, str], texts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """[passages, positions] each: the text's log-probabilities, and the likeliest tokens."""
    settings = {"model": model, "draft": "none", "engine.max_context": len(texts[0]) + 1} | rounding
    with Engine(load_settings(None, settings | {"engine.kv_cache_gib": 1})) as engine:
        scores = [_scores(engine, ids) for ids in texts]
    return np.stack([each.log_probs[1:, 0] for each in scores]), np.stack([each.ids[1:, 1] for each in scores])


def _scores(engine: Engine, ids: list[int]) -> PromptScores:
    [[update]] = answer_all(engine, [ids], 0, returns=Returns(prompt_log_probs=1))
    assert update.prompt_scores
    return update.prompt_scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dataset", type=Path, help="in any layout that `draftline bench` reads")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=384, help="in each passage")
    parser.add_argument("--round", nargs="+", choices=_ROUNDINGS, default=list(_ROUNDINGS), help="what is in FP8")
    args = parser.parse_args()
    texts = passages(args.model, args.dataset, args.passages, args.tokens)
    plain, best = predictions(args.model, {}, texts)
    print(f"As stored: perplexity {np.exp(-plain.mean()):.3f} over {plain.size:,} predictions", flush=True)
    for name in args.round:
        rounded, rounded_best = predictions(args.model, _ROUNDINGS[name], texts)
        losses = (plain - rounded).mean(1)
        print(
            f"{name.capitalize()} in FP8: perplexity {np.exp(-rounded.mean()):.3f} ({np.expm1(losses.mean()):+.2%}, "
            f"standard error {losses.std(ddof=1) / len(losses) ** 0.5:.2%}), "
            f"the same likeliest token {(best == rounded_best).mean():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
