"""The target's pass."""

import torch

from draftline.kernels.records import cache_cells
from draftline.models.cache import KVCache
from draftline.models.decoder import Decoder
from draftline.rounds.batch_state import Board
from draftline.rounds.inputs import Inputs
from draftline.rounds.layers import Layers
from draftline.rounds.spec import Shape
from draftline.rounds.stages import CacheCost


class TargetModel:
    def __init__(self, decoder: Decoder, hook: str | None) -> None:
        self.decoder, self._hook = decoder, hook

    def cache_cost(self) -> CacheCost:
        return CacheCost.on(self.decoder.table.device, self.decoder.cache_shape.block_bytes)

    def attach(self, board: Board, blocks: int) -> None:
        self._board = board
        rope = self.decoder.make_rope(board.spec.capacity)
        self._inputs = Inputs(board, self.decoder.table, rope, self._hook)
        self.cache = KVCache(self.decoder.cache_shape, blocks, board.device)
        self._layers = Layers.of_decoder(board, self.decoder, self.cache, rope.table, board.spec.feature_layers)

    def forward(self, shape: Shape) -> None:
        if shape.is_static:  # Sampling comes later, so it needs no graph of its own here.
            shape = shape._replace(sampled=False)
        self._board.graphs.run("target", shape, self._forward)

    def keep_paths(self, shape: Shape) -> None:
        self._board.graphs.run("keep paths", shape, self._keep_paths)

    def _forward(self, shape: Shape) -> None:
        board, inputs, index = self._board, self._inputs, self._board.index(shape)
        rows = board.locate(index.rows)
        given = board.given_index[0, : shape.rows] if shape.given else None
        layout = inputs.layout(shape, rows, index.target_runs, given, index.tree_rows)
        embedded = inputs.embed(shape, rows, given)
        *states, hidden = self._layers.forward(embedded, layout, inputs.layer_rows(shape, given))
        choosing = hidden if index.logit_rows is None else hidden[index.logit_rows]
        self.decoder.logits(choosing, board.logits[: shape.logit_rows])
        if shape.scored is not None:
            start, end = index.starts[shape.scored : shape.scored + 2]
            self.decoder.logits(hidden[start:end], board.context_logits[: end - start])
        if shape.proposals is not None and board.spec.feature_layers:
            features = board.features[: shape.rows].split(board.spec.hidden_size, dim=1)
            for part, state in zip(features, states, strict=True):
                part.copy_(state)

    def _keep_paths(self, shape: Shape) -> None:
        board, steps = self._board, self._board.index(shape).ancestors.shape[1]
        slots = board.batch[len(shape.chunks) : shape.batch_size, None]
        roots = board.history.previous_lengths[slots] - 1
        stored = roots + board.paths[: shape.generating, :steps]
        logical = roots + torch.arange(steps, device=board.device)
        self.cache.move(*(cache_cells(board.block_table, slots, places).flatten() for places in (stored, logical)))
