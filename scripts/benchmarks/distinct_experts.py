"""How many of a layer's experts a round reads: `python -m scripts.benchmarks.distinct_experts MODEL [DATASET]`.

It answers a batch of prompts, then reads each text again without graphs and notes every token's experts. Reading and
decoding share their bits, so those are the ones that the rounds chose. A round's drafts are the answer's next tokens.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from draftline.config import load_settings
from draftline.engine.engine import Engine
from draftline.engine.request import Returns
from draftline.kernels import kernels_for
from draftline.kernels.cpu.experts import route
from draftline.kernels.records import Experts, Norm, Stream
from scripts.benchmarks.checkpoints import write_cut
from scripts.benchmarks.in_process import answer_all
from scripts.benchmarks.quantisation import passages

TOKENS = 49_000
"""Random ids lie below this."""


def chosen_experts(engine: Engine, device: torch.device, text: list[int]) -> np.ndarray:
    """bool [layers with experts, tokens, routed experts]."""
    kernels, chunks = kernels_for(device), defaultdict(list)
    add_experts = kernels.add_experts

    def noting(stream: Stream, experts: Experts, next_norm: Norm | None) -> Stream:
        rows = stream.values.float()
        if stream.squares is not None:
            rows = rows * (stream.residual.square().mean(1, keepdim=True) + stream.eps).rsqrt()
        logits = (rows @ experts.router.weight.float().T).cpu()
        sigmoid = experts.sigmoid and experts.sigmoid._replace(bias=experts.sigmoid.bias.cpu())
        chosen = route(logits, experts._replace(sigmoid=sigmoid))[0][:, : experts.top_k]
        chunks[id(experts)].append(torch.zeros(len(rows), experts.routed, dtype=torch.bool).scatter_(1, chosen, True))
        return add_experts(stream, experts, next_norm)

    with mock.patch.object(kernels, "add_experts", noting):
        answer_all(engine, [text], 0, returns=Returns(prompt_log_probs=0))  # Else the last layer skips most rows.
    if not chunks:
        raise SystemExit("the model has no layer whose MLP is a mixture of experts alone")
    layers = torch.stack([torch.cat(own) for own in chunks.values()])
    assert layers.shape[1] == len(text), "rounds without graphs have no padding"
    return layers.numpy()


def distinct_experts(chosen: np.ndarray, prompt_tokens: int, drafts: list[int]) -> dict[str, tuple[float, float]]:
    """A layer's mean for each kind of round, and that of even chance. `chosen` is [texts, layers, tokens, experts]."""
    batch, experts, answer = len(chosen), chosen.shape[3], chosen[:, :, prompt_tokens:]
    rounds = {"Plain, batch 1": (answer, 1), f"Plain, batch {batch}": (answer.any(0), batch)}
    for count in drafts:
        windows = np.lib.stride_tricks.sliding_window_view(answer, count + 1, axis=2)
        rounds[f"{count} drafts, batch 1"] = windows.any(-1), count + 1
    rounds[f"A prompt of {prompt_tokens}"] = chosen[:, :, :prompt_tokens].any(2), prompt_tokens
    return {
        name: (touched.mean() * experts, experts * (1 - (1 - chosen.mean()) ** rows))
        for name, (touched, rows) in rounds.items()
    }


def measure(settings: dict[str, Any], prompts: list[list[int]], answer_tokens: int) -> np.ndarray:
    length = len(prompts[0]) + answer_tokens
    fixed = {"cuda_graphs": False, "prefix_cache": False, "max_batch_size": len(prompts), "max_context": length + 1}
    fixed["kv_cache_gib"] = 1
    loaded = load_settings(None, {"draft": "none"} | {f"engine.{name}": own for name, own in fixed.items()} | settings)
    with Engine(loaded) as engine:
        answers = zip(prompts, answer_all(engine, prompts, answer_tokens), strict=True)
        texts = [ids + [token for update in updates for token in update.token_ids] for ids, updates in answers]
        return np.stack([chosen_experts(engine, engine.parts.state.device, text) for text in texts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="or a config file, for random weights")
    parser.add_argument("dataset", type=Path, nargs="?", help="of prompts; without one they are random ids")
    parser.add_argument("--layers", type=int, default=4, help="with random weights")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--answer-tokens", type=int, default=32)
    parser.add_argument("--drafts", type=int, nargs="+", default=[3, 5])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        is_random = Path(args.model).is_file()
        model = write_cut(Path(args.model), args.layers, Path(folder)) if is_random else args.model
        if args.dataset:
            prompts = passages(model, args.dataset, args.batch, args.prompt_tokens)
        else:
            prompts = np.random.default_rng(0).integers(TOKENS, size=(args.batch, args.prompt_tokens)).tolist()
        chosen = measure({"model": model, "engine.random_weights": is_random}, prompts, args.answer_tokens)
    print(f"| Round | Of {chosen.shape[3]} experts | By chance |\n|---|---|---|")
    for name, (measured, by_chance) in distinct_experts(chosen, args.prompt_tokens, args.drafts).items():
        print(f"| {name} | {measured:.1f} | {by_chance:.1f} |")


if __name__ == "__main__":
    main()
