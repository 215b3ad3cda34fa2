"""Times whole colocated rounds of the default model and head: `python -m scripts.benchmarks.kernels.rounds`.

A figure is the median time from one round's report to the next, by the GPU's clock, in answers to random ids.
"""

import statistics
from collections import defaultdict
from unittest import mock

import numpy as np

from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.rounds.spec import RoundSpec
from scripts.benchmarks.in_process import answer_all
from scripts.benchmarks.report import markdown

CASES = ((1, 200), (1, 1200), (2, 200), (2, 1200), (32, 200))
"""Batch, and tokens in each prompt."""
CHAINS, TREES, ANSWER_TOKENS = (3, 5), (15, 31), 96
SETTINGS = {
    "engine.max_batch_size": 32,
    "engine.max_context": 2048,
    "engine.kv_cache_gib": 1,
    "engine.prefix_cache": False,
    "speculation.suffix_draft_tokens": 0,
}


def round_microseconds(engine: Engine, prompts: list[list[int]], drafts: int) -> float | None:
    """None for a tree that the engine does not have at this batch size."""
    loop, batch = engine.parts.loop, len(prompts)
    trees = {(spec.batch_size, spec.drafts): spec for spec in engine.parts.state.config.shaped_rounds}
    if drafts in TREES and (batch, drafts) not in trees:
        return None
    times: dict[tuple[int, int], list[float]] = defaultdict(list)

    def note(batch: int, drafts: int, seconds: float) -> None:
        times[batch, drafts].append(1e6 * seconds)

    def note_tree(spec: RoundSpec, seconds: float) -> None:
        note(spec.batch_size, spec.drafts, seconds)

    # No request can ask for a tree. The planner puts one in the place of a chain that it has chosen itself.
    with (
        mock.patch.multiple(loop.planner.policy, choose=lambda *_: CHAINS[-1], record_cost=note),
        mock.patch.multiple(loop.shapes, choose=lambda size: trees.get((size, drafts)), record_cost=note_tree),
    ):
        answer_all(engine, prompts, ANSWER_TOKENS, num_draft_tokens=None if drafts in TREES else drafts)
    return statistics.median(times[batch, drafts])


def table(engine: Engine) -> str:
    rows = []
    for batch, length in CASES:
        prompts = np.random.default_rng(0).integers(engine.tokenizer.size // 2, size=(batch, length)).tolist()
        times = [round_microseconds(engine, prompts, drafts) for drafts in (0, *CHAINS, *TREES)]
        rows.append([f"{batch}, after {length:,} tokens", *times])
    return markdown(["Batch", "Plain", *(f"Chains of {n}" for n in CHAINS), *(f"Trees of {n}" for n in TREES)], rows)


def main() -> None:
    with Engine(load_settings(None, SETTINGS | {"target_device": "cuda"})) as engine:
        print(table(engine))


if __name__ == "__main__":
    main()
