"""Drafts with a separate language model."""

from itertools import pairwise

import numpy as np
import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import PAGE, RowIndex, Runs
from draftline.models.decoder import Decoder
from draftline.rounds.batch_state import Board
from draftline.rounds.layers import Layers
from draftline.rounds.spec import Shape


class ModelDrafter(NetworkDrafter):
    """A twin of the target reads embedding rows and edits as the target does. Any other model reads ids,
    and passes over the prompt rows that have none it knows: they keep their place in its cache, so that
    blocks line up with the target's, but take no position and are never attended to."""

    def __init__(self, decoder: Decoder, is_twin: bool, image_token_id: int | None, hook: str | None) -> None:
        super().__init__(decoder.table, decoder.cache_shape, decoder.make_rope, hook if is_twin else None)
        self._decoder, self._is_twin = decoder, is_twin
        self._image_token_id = -1 if image_token_id is None else image_token_id

    def attach(self, board: Board, blocks: int) -> None:
        super().attach(board, blocks)
        self._layers = Layers.of_decoder(board, self._decoder, self.cache, self._rope.table, feature_layers=())
        self._visible = torch.ones_like(board.tokens, dtype=torch.uint8)
        self._ranks = torch.zeros_like(board.tokens)

    def _propose(self, shape: Shape) -> None:
        index = self._board.index(shape)
        if shape.chunks and not self._is_twin:
            self._mark_readable_rows(shape)
        # Each run ends one token past the target's: at the token just chosen, or the prompt's next.
        offsets = [np.append(chunk, chunk[-1] + 1) for chunk in index.chunk_offsets]
        offsets += [np.arange(shape.width)] * shape.generating
        runs = index.runs([len(run) for run in offsets])
        hidden = self._forward(shape, index.once("catch up", lambda: index.row_index(offsets)), runs, catching_up=True)
        if not shape.proposals or shape.unfinished == shape.batch_size:
            return
        hidden = hidden[index.newest_rows(self._board.report, np.array(runs.starts[1:]))]
        for step in range(shape.proposals):
            if step:
                hidden = self._forward(shape, index.drafting_index([step - 1]), index.runs([1] * len(hidden)))
            logits = hidden.new_empty(len(hidden), len(self._table), dtype=torch.float32)
            self._pick(shape, self._decoder.logits(hidden, logits), None, step)

    def _forward(self, shape: Shape, row_index: RowIndex, runs: Runs, catching_up: bool = False) -> torch.Tensor:
        inputs, given = self._inputs, None
        rows = inputs.locate(row_index, before_commit=catching_up)
        if not self._is_twin:
            shape = shape._replace(edited=False)
            rows = rows._replace(rope_rows=self._ranks[rows.slots, rows.positions.clamp(min=0)])
        elif catching_up and shape.given:
            given = self._given(shape)
        layout = inputs.layout(shape, rows, runs, given)._replace(visible=None if self._is_twin else self._visible)
        return self._layers.forward(inputs.embed(shape, rows, given), layout, inputs.layer_rows(shape, given))[-1]

    def _given(self, shape: Shape) -> torch.Tensor:
        starts = self._board.index(shape).starts
        own, following = self._board.given_index[:, : shape.rows]
        prompts = pairwise(starts[: len(shape.chunks) + 1])
        parts = [part for start, end in prompts for part in (own[start, None], following[start:end])]
        return torch.cat([*parts, following[shape.context_rows :]])

    def _mark_readable_rows(self, shape: Shape) -> None:
        board = self._board
        slots = board.batch[: len(shape.chunks)]
        places = (board.draft_pages[slots, :, None] * PAGE + torch.arange(PAGE, device=board.device)).flatten(1)
        ids = board.tokens[slots].gather(1, places)
        is_answer = places >= board.history.previous_lengths[slots, None]
        visible = is_answer | ((ids >= 0) & (ids < len(self._table)) & (ids != self._image_token_id))
        self._visible[slots] = visible.byte()
        self._ranks[slots] = (visible.cumsum(dim=1) - 1).clamp(min=0).int()
