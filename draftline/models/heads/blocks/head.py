"""Loads a block drafter, published or our own."""

import logging
from typing import NamedTuple

import torch

from draftline.errors import SetupError
from draftline.kernels import kernels_for
from draftline.kernels.records import Codebooks, LayerCache, Layout, Linear
from draftline.models.heads.blocks.layers import ConvolvedLayers, Layers
from draftline.models.heads.fusion import Fusion
from draftline.models.heads.spec import HeadSpec
from draftline.models.heads.stored import StoredHead
from draftline.models.rope import Rope
from draftline.models.weights.loader import WeightLoader

log = logging.getLogger(__name__)


class Markov(NamedTuple):
    """DSpark's bias on a draft's logits, from the token before it."""

    table: torch.Tensor
    output: Linear


class Selector(NamedTuple):
    """DFlash 2's, which chooses among each row's best tokens."""

    projection: Linear
    codebooks: Codebooks


class BlockHead:
    def __init__(
        self, spec: HeadSpec, table: torch.Tensor, target_output: Linear, live_vocab: int, random_weights: bool = False
    ) -> None:
        """`table` and `target_output` are the target's, which a head uses unless it stores its own."""
        assert spec.block
        self.config, self._spec, self._kernels = spec.block, spec, kernels_for(table.device)
        stored = StoredHead(spec, table, live_vocab, random_weights)
        loader, config = stored.loader, self.config
        self.table, self.token_ids = stored.table(), stored.token_ids
        self.cache_shape = spec.family.cache_shape(spec.config, table.dtype).for_head(config.num_hidden_layers)
        self.layers = (ConvolvedLayers if config.conv_kernel_size else Layers)(loader, config)
        self._fuse, self._context_norm = Fusion(spec, loader), loader.norm("hidden_norm")
        self._final_norm, output = loader.norm("norm"), stored.output("lm_head", target_output)
        self._output = self._kernels.prepare(output)
        self.masks = self._masks(loader)
        """The embeddings of a whole block's rows after its anchor."""
        self.markov = self._markov(loader, output) if config.markov_rank else None
        self.selector = self._selector(loader) if config.selector_rank else None
        if config.enable_confidence_head:
            inputs = config.hidden_size + config.confidence_head_with_markov * config.markov_rank
            loader.dense("confidence_head.proj", 1, inputs)
            log.info("head %s: its confidence head is not used; acceptance is measured instead", spec.checkpoint.name)
        stored.refuse_unread()

    def make_rope(self, positions: int) -> Rope:
        return Rope(self._spec.config, self.config.head_size, positions, self.table.device)

    def remember(self, features: torch.Tensor, layout: Layout, caches: list[LayerCache]) -> None:
        """Caches each layer's keys and values for tokens that the target has read."""
        # No `lookup` comes first here. The products start only after this norm's wait, so they may read the layout.
        context = self._kernels.rms_norm(self._fuse(features), self._context_norm, features.dtype, is_vast=True)
        self.layers.remember(context, layout, caches)

    def finish(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The final hidden states, and their logits."""
        kernels, config = self._kernels, self.config
        hidden = kernels.rms_norm(output, self._final_norm, self.table.dtype, is_vast=True)
        logits = kernels.linear(hidden, self._output, output.new_empty(len(hidden), self._output.outputs))
        if config.output_multiplier != 1:
            logits *= config.output_multiplier
        cap = config.final_logit_softcapping
        return hidden, kernels.cap_logits(logits, cap) if cap else logits

    def _masks(self, loader: WeightLoader) -> torch.Tensor:
        config = self.config
        if config.mask_token_id is None:
            shape = config.block_size - 1, config.hidden_size
            return loader.matrix(loader.read("mask_embeddings.weight", shape))
        return (self.table[config.mask_token_id] * config.input_embedding_scale).repeat(config.block_size - 1, 1)

    def _markov(self, loader: WeightLoader, output: Linear) -> Markov:
        rank, (vocab_size, width) = self.config.markov_rank, self.table.shape
        if self._spec.format == "draftline":  # Its two tables are projections of the target's, and so small to store.
            down = loader.dense("markov_head.down", rank, width).weight
            table = self.table @ down.T * self.config.input_embedding_scale
            weight = output.weight @ loader.dense("markov_head.up", width, rank).weight
        else:
            table = loader.matrix(loader.read("markov_head.markov_w1.weight", (vocab_size, rank)))
            weight = loader.matrix(loader.read("markov_head.markov_w2.weight", (output.outputs, rank)))
        return Markov(table, self._kernels.prepare(Linear(weight)))

    def _selector(self, loader: WeightLoader) -> Selector:
        if self.token_ids is not None:
            raise SetupError(
                f"head {self._spec.checkpoint.name} has a selector and a reduced vocabulary, which do not go together"
            )
        rank, (vocab_size, width) = self.config.selector_rank, self.table.shape
        names = (f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor"))
        # Published without the ending, which transformers adds when it saves such a model again.
        names = (f"{name}.weight" if loader.has(f"{name}.weight") else name for name in names)
        predecessors, successors = (loader.matrix(loader.read(name, (vocab_size, rank))) for name in names)
        projection = self._kernels.prepare(loader.dense("candidate_selector.hidden_projection", rank, width))
        return Selector(projection, Codebooks(predecessors, successors))
