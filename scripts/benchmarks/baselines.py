"""Times vLLM or transformers in a process of its own, which may be another environment's.

It loads, creates FOLDER/ready, waits for FOLDER/go and writes FOLDER/figures.json.
"""

import argparse
import io
import json
import time
from pathlib import Path
from typing import Any

from PIL import Image

from scripts.benchmarks.method import PHOTO_QUESTION, Figures, decoding_figures, photo_figures


class Vllm:
    """Through its offline class, so it pays for no network."""

    def __init__(self, options: argparse.Namespace) -> None:
        from vllm import LLM

        self._options = options
        self._engine = LLM(
            options.model,
            load_format="dummy",
            dtype="bfloat16",
            max_model_len=2048,
            max_num_seqs=32,
            enable_prefix_caching=False,
            attention_backend="FLASH_ATTN",
            gpu_memory_utilization=0.02,  # Only a start-up check, once the cache's size is given.
            kv_cache_memory_bytes=int(options.kv_cache_gib * 2**30),
        )

    def measure(self) -> Figures:
        figures = decoding_figures(self._generate, [1, 32], 256)
        return figures | (photo_figures(self._look, self._options.images) if self._options.images else {})

    def _generate(self, prompts: list[list[int]], tokens: int) -> None:
        self._run([{"prompt_token_ids": ids} for ids in prompts], tokens)

    def _look(self, photo: bytes) -> None:
        prompt = f"<|im_start|>User:<image>{PHOTO_QUESTION}<end_of_utterance>\nAssistant:"
        self._run([{"prompt": prompt, "multi_modal_data": {"image": Image.open(io.BytesIO(photo))}}], 1)

    def _run(self, prompts: list[Any], tokens: int) -> None:
        from vllm import SamplingParams

        self._engine.generate(
            prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False
        )


class Transformers:
    """Eager `generate` on the language model's shape, with random weights."""

    def __init__(self, options: argparse.Namespace) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(options.model).get_text_config()
        with torch.device(options.device):
            dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
            self._model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def measure(self) -> Figures:
        return decoding_figures(self._generate, [1], 32)

    def _generate(self, prompts: list[list[int]], tokens: int) -> None:
        import torch

        ids = torch.tensor(prompts, device=self._model.device)
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        self._model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "transformers"])
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--kv-cache-gib", type=float, default=4)
    parser.add_argument("--images", type=Path)
    options = parser.parse_args()
    engine = (Vllm if options.engine == "vllm" else Transformers)(options)
    (options.folder / "ready").touch()
    while not (options.folder / "go").exists():
        time.sleep(0.05)
    (options.folder / "figures.json").write_text(json.dumps(engine.measure()))


if __name__ == "__main__":
    main()
