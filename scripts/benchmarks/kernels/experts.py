"""What a layer with experts costs, with random weights: `python -m scripts.benchmarks.kernels.experts CONFIG...`.

Each figure is a quarter of a graph of four layers, which for whole layers includes the start and end of a pass.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from draftline.config import Settings
from draftline.kernels import kernels_for
from draftline.kernels.records import PAGE, Experts, Norm, Recurrence, Stream, upload
from draftline.models.language import LanguageCheckpoint
from draftline.models.loading import load_decoder
from scripts.benchmarks.checkpoints import write_cut
from scripts.benchmarks.kernels.passes import layout_of, random_cache
from scripts.benchmarks.kernels.timer import GPU, Work, rested_microseconds
from scripts.benchmarks.report import markdown

LAYERS, CACHED, VOCABULARY = 4, 560, 4096
LAYER_ROWS, EXPERT_ROWS = (1, 4), (32, 2048)
HEADER = ["Shape", "Layer, 1 row", "Layer, 4 rows", "Experts, 32 rows", "Experts, 2,048 rows"]
_CHANGES = {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"] * LAYERS, "vocab_size": VOCABULARY}
_CHANGES |= {f"{name}_token_id": 0 for name in ("bos", "eos", "pad")}


class Mixture:
    def __init__(self, config_file: Path, device: torch.device) -> None:
        with tempfile.TemporaryDirectory() as folder:
            cut = write_cut(config_file, LAYERS, Path(folder), **_CHANGES)
            self._decoder = load_decoder(LanguageCheckpoint(cut, True), VOCABULARY, device, torch.bfloat16)
        self._device, self._kernels, shape = device, kernels_for(device), self._decoder.cache_shape
        self._rope = self._decoder.make_rope(CACHED + PAGE).table
        self._cache = random_cache(shape, 1 + (CACHED + PAGE) // PAGE, device)
        if shape.recurrent:
            sizes = shape.recurrent.tensors(1, 0, Settings().speculation.max_draft_tokens, shape.dtype)
            for stack in self._cache.add_states(sizes):
                stack.zero_()
        self._experts: list[Experts] = []
        self._norm = Norm(torch.ones(self._decoder.table.shape[1], device=device), 1e-6)
        with mock.patch.object(self._kernels, "add_experts", partial(self._note, self._kernels.add_experts)):
            self.layers(1)()
        if len(self._experts) != LAYERS:
            raise SystemExit(f"in {config_file}, not every layer's MLP is a mixture of experts alone")

    def _note(self, add: Callable[..., Stream], stream: Stream, experts: Experts, next_norm: Norm | None) -> Stream:
        self._experts.append(experts)
        return add(stream, experts, next_norm)

    def layers(self, rows: int) -> Work:
        """One sequence's newest token and drafts. A recurrent state is one token behind, as after a plain round."""
        recurrence = Recurrence(*(upload([count], self._device) for count in (CACHED - 1, CACHED + 1, 0, 0)))
        layout = layout_of([rows], CACHED, self._rope)._replace(recurrence=recurrence)
        layout.runs.whole_starts()

        def work() -> torch.Tensor:
            embedded = self._kernels.lookup(self._decoder.table, layout.rows.ids)
            return self._decoder.forward(embedded, layout._replace(memo={}), self._cache, feature_layers=())[-1]

        return work

    def experts(self, rows: int) -> Work:
        """With their router and their sum."""
        stream = self._kernels.enter(self._decoder.table[:rows], self._norm, torch.bfloat16)

        def work() -> torch.Tensor:
            for experts in self._experts:
                added = self._kernels.add_experts(stream, experts, self._norm)
            return added.residual

        return work

    def microseconds(self) -> list[float]:
        works = [*map(self.layers, LAYER_ROWS), *map(self.experts, EXPERT_ROWS)]
        return [rested_microseconds(work) / LAYERS for work in works]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="+", help="each a model's config.json")
    print(markdown(HEADER, [[file, *Mixture(file, GPU).microseconds()] for file in parser.parse_args().configs]))


if __name__ == "__main__":
    main()
