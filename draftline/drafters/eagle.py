"""Drafts a chain by running one module again and again (MTP-Eagle, EAGLE, EAGLE-3)."""

from collections.abc import Sequence

import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import Layout
from draftline.models.heads.head import DraftHead
from draftline.rounds.batch_state import Board
from draftline.rounds.layers import Layers
from draftline.rounds.spec import Shape


class EagleDrafter(NetworkDrafter):
    def __init__(self, head: DraftHead, hook: str | None) -> None:
        super().__init__(head.table, head.cache_shape(1), head.make_rope, hook)
        self._head, self._module = head, head.modules[0]

    def attach(self, board: Board, blocks: int) -> None:
        super().attach(board, blocks)
        self._layers = Layers(board, self._read_features, self._rope.table)
        self._newest = torch.zeros(board.spec.max_batch_size, board.spec.hidden_size, device=board.device)
        """The module's output for each drafting sequence's last accepted token."""

    def _propose(self, shape: Shape) -> None:
        board, index = self._board, self._board.index(shape)
        embedded, layout = self._following_tokens(shape)
        features, count = board.features[: shape.rows], shape.batch_size - shape.unfinished
        if not (shape.proposals and count):
            self._module.remember(embedded, self._head.fuse(features), layout, self.cache.layers[0])
            return
        (output,) = self._layers.forward(embedded, layout, [features])
        torch.index_select(output, 0, index.newest_rows(board.report, index.starts[1:]), out=self._newest[:count])
        if board.graphs.can_start and not shape.unfinished:
            # From here on a prompt that has been read is like any other sequence, so the shape recurs.
            count = board.spec.padded_batch(count)
            shape = Shape((), count, shape.drafts, shape.proposals, shape.tree, shape.sampled, shape.edited)
        board.graphs.run("draft steps", shape, lambda steps: self._draft(steps, self._newest[:count]))

    def _following_tokens(self, shape: Shape) -> tuple[torch.Tensor, Layout]:
        """The token after each of the target's rows, to pair with it. Rejected rows are overwritten later."""
        board, inputs, index = self._board, self._inputs, self._board.index(shape)
        rows = inputs.locate(index.chain_rows, before_commit=True, id_shift=1)
        given, given_next = board.given_index[:, : shape.rows] if shape.given else (None, None)
        layout = inputs.layout(shape, rows, index.runs(index.lengths), given)
        return inputs.embed(shape, rows, given_next, id_shift=1), layout

    def _read_features(
        self, embedded: torch.Tensor, layout: Layout, features: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        return [self._module.forward(embedded, self._head.fuse(*features), layout, self.cache.layers[0])]

    def _draft(self, shape: Shape, output: torch.Tensor) -> None:
        inputs, index = self._inputs, self._board.index(shape)
        for step in range(shape.proposals or 0):
            hidden, readout = self._module.finish(output)
            self._pick(shape, self._head.logits(0, readout), self._head.token_ids, step)
            if step + 1 != shape.proposals:
                rows = inputs.locate(index.drafting_index([step - 1]), id_shift=1)
                layout = inputs.layout(shape, rows, index.runs([1] * len(hidden)))
                output = self._module.forward(
                    inputs.embed(shape, rows, id_shift=1), hidden, layout, self.cache.layers[0]
                )
