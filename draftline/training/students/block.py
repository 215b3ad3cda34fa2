"""The maths of `BlockHead`, in DSpark's design. Its rows are causal, so a short block is the start of a whole one."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from draftline.kernels import kernels_for
from draftline.kernels.records import upload
from draftline.models.heads.blocks.config import BlockConfig
from draftline.models.heads.spec import BlockHeadConfig, HeadTarget
from draftline.models.mixers.attention import head_size_of
from draftline.models.rope import Rope
from draftline.training.batch import Batch
from draftline.training.options import HeadOptions
from draftline.training.students.attention import attend
from draftline.training.students.base import Student, ahead
from draftline.training.students.layer import StudentLayer, turns_of
from draftline.training.teacher import Teacher

_MARKOV_RANK = 256


def new_block_config(layer: Any, head: HeadOptions, table: torch.Tensor) -> BlockConfig:
    """With the heads of `layer`, and a scale that brings the target's embedding `table` near 1."""
    assert head.block_size and head.layers
    size = float(torch.linalg.vector_norm(table, dtype=torch.float32)) / table.numel() ** 0.5
    return BlockConfig(
        hidden_size=layer.hidden_size,
        intermediate_size=head.intermediate_size,
        num_hidden_layers=head.layers,
        num_attention_heads=layer.num_attention_heads,
        num_key_value_heads=layer.num_key_value_heads,
        head_dim=head_size_of(layer),
        rms_norm_eps=layer.rms_norm_eps,
        rope_theta=layer.rope_parameters["rope_theta"],
        feature_layers=head.feature_layers,
        block_size=head.block_size,
        sample_from_anchor=True,
        is_causal=True,
        input_embedding_scale=2.0 ** -round(math.log2(size)),
        markov_rank=min(_MARKOV_RANK, layer.hidden_size),
    )


class BlockStudent(Student):
    def __init__(self, block: BlockConfig, head: HeadOptions, final_gain: torch.Tensor, seed: int) -> None:
        self._block, self._rope_table = block, final_gain.new_empty(0)
        super().__init__(block.layer_config(), head, final_gain, seed)

    def inputs(self, teacher: Teacher, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """It embeds only an answer's tokens, and counts an image's one by one."""
        device, lengths = teacher.device, batch.lengths
        if len(self._rope_table) < lengths.max():
            self._rope_table = Rope(self._config, self._block.head_size, 2 * int(lengths.max()), device).table
        places = upload(np.concatenate([np.arange(length) for length in lengths]), device)
        embedded = kernels_for(device).lookup(teacher.decoder.table, batch.ids, scale=self._block.input_embedding_scale)
        return embedded, self._rope_table[places]

    def unroll(
        self, batch: Batch, features: torch.Tensor, embedded: torch.Tensor, rope_rows: torch.Tensor, steps: int
    ) -> Iterator[torch.Tensor]:
        """A block starts at the token after its anchor. Its rows are [steps, anchors, H]."""
        weights = {name: weight.to(features.dtype) for name, weight in self.weights.items()}
        outer, turns = StudentLayer(weights, "", self._config), turns_of(rope_rows, features.dtype)
        context = outer.norm("hidden_norm", outer.linear("fuse", features))
        tokens, block_turns = (torch.stack(ahead(part[batch.anchors], steps)[1:]) for part in (embedded, turns))
        masks = weights["mask_embeddings"][: steps - 1, None].expand_as(tokens[1:])
        stream = torch.cat([tokens[:1], masks])
        for number in range(self._block.num_hidden_layers):
            layer = StudentLayer(weights, f"layers.{number}.", self._config)
            normed, seen = layer.normed(stream), layer.keys_and_values(context, turns)
            own = list(zip(*layer.keys_and_values(normed, block_turns), strict=True))
            asking = enumerate(layer.queries(normed, block_turns), start=1)
            attended = [attend(queries, seen, own[:visible], batch.spans[0]) for visible, queries in asking]
            stream = layer.finish(stream, torch.stack(attended))
        # The Markov head's bias is a shift of the output, which the target's head turns into logits with the rest.
        yield from outer.norm("norm", stream) + outer.linear("markov_head.up", outer.linear("markov_head.down", tokens))

    def stored_config(self, target: HeadTarget) -> BlockHeadConfig:
        return BlockHeadConfig(target=target, block=self._block.model_dump(exclude_unset=True))

    def _first_weights(self, final_gain: torch.Tensor) -> dict[str, torch.Tensor]:
        block, width = self._block, len(final_gain)
        weights = {
            "hidden_norm": torch.ones(width),
            "norm": final_gain.clone(),
            # One for each row, which RoPE alone would be slow to tell apart.
            "mask_embeddings": self._matrix(block.block_size - 1, width, 0.3 * width**0.5),
            "markov_head.down": self._matrix(block.markov_rank, width),
            "markov_head.up": self._matrix(width, block.markov_rank, 0.1),
        }
        for number in range(block.num_hidden_layers):
            own = {f"{name}_layernorm": torch.ones(width) for name in ("input", "post_attention")}
            own |= {f"self_attn.{name}_norm": torch.ones(block.head_size) for name in "qk"} | self._layer_matrices()
            weights |= {f"layers.{number}.{name}": weight for name, weight in own.items()}
        return weights
