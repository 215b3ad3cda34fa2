"""Vanilla MTP: one module and one cache for each draft."""

import numpy as np
import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import Rows
from draftline.models.heads.head import DraftHead
from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape


class VanillaDrafter(NetworkDrafter):
    """A generating sequence's rows are the loop's window, after one row that is used only when every draft
    was accepted: then the window has moved on by more than its length."""

    def __init__(self, head: DraftHead, hook: str | None, window: int) -> None:
        super().__init__(head.table, head.cache_shape(window), head.make_rope, hook)
        self._head, self._window = head, window

    def attach(self, board: Board, blocks: int) -> None:
        super().attach(board, blocks)
        # The window holds ids, which cannot stand for the last rows of a prompt given as embeddings.
        self._prompt_ends = self._table.new_zeros(len(board.tokens), self._window + 1, self._table.shape[1])

    def _propose(self, shape: Shape) -> None:
        board, head, index = self._board, self._head, self._board.index(shape)
        rows = self._locate(shape)
        given, given_next = board.given_index[:, : shape.rows] if shape.given else (None, None)
        layout = self._inputs.layout(shape, rows, index.runs(index.lengths), given)
        embedded = self._with_prompt_ends(shape, rows, self._inputs.embed(shape, rows, given_next, id_shift=1))
        hidden = head.fuse(board.features[: shape.rows])
        last_rows = index.constant("last rows", lambda: index.starts[1:] - 1)
        for step in range(self._window):
            number = step % len(head.modules)
            module = head.modules[number]
            output, readout = module.finish(
                module.forward(embedded, hidden, layout, self.cache.layers[step])[last_rows]
            )
            if shape.unfinished < shape.batch_size:
                self._pick(shape, head.logits(number, readout[shape.unfinished :]), head.token_ids, step)
            if step + 1 < self._window:
                embedded, hidden = embedded.roll(-1, dims=0), hidden.roll(-1, dims=0)
                embedded[last_rows], hidden[last_rows] = self._next_embeddings(shape, step), output

    def _locate(self, shape: Shape) -> Rows:
        board, index = self._board, self._board.index(shape)
        prompts = [
            offsets - (chunk.remaining == 0) for offsets, chunk in zip(index.chunk_offsets, shape.chunks, strict=True)
        ]
        windows = [np.arange(-self._window - 2, -1)] * shape.generating
        rows = board.locate(index.once("windows", lambda: index.row_index(prompts + windows)))
        is_spare = index.constant("spare", lambda: np.isin(np.arange(shape.rows), index.starts[len(prompts) :])) > 0
        wanted = torch.where(
            is_spare,
            rows.positions == board.history.previous_lengths[rows.slots] - 1,
            rows.positions >= board.first_position[rows.slots],
        )
        return rows._replace(positions=torch.where(wanted, rows.positions, -1), ids=board.drafter_ids[: shape.rows])

    def _with_prompt_ends(self, shape: Shape, rows: Rows, embedded: torch.Tensor) -> torch.Tensor:
        index, places = self._board.index(shape), (rows.positions + 1) % (self._window + 1)
        if shape.given:
            bounds = zip(index.starts, index.starts[1 : len(shape.chunks) + 1], strict=False)
            last = index.constant(
                "ends", lambda: [row for start, end in bounds for row in range(start, end)[-self._window - 1 :]]
            )
            self._prompt_ends[rows.slots[last], places[last]] = embedded[last]
        was_given = rows.positions + 1 < self._board.given_length[rows.slots]
        was_given[: shape.context_rows] = False
        return torch.where(was_given[:, None], self._prompt_ends[rows.slots, places], embedded)

    def _next_embeddings(self, shape: Shape, step: int) -> torch.Tensor:
        """Of each sequence's new draft; for an unfinished prompt, of the token that really comes there."""
        index = self._board.index(shape)
        offsets = [[step + 1 - chunk.remaining] for chunk in shape.chunks[: shape.unfinished]]
        offsets += [[step]] * (shape.batch_size - shape.unfinished)
        return self._inputs.embed(
            shape, self._board.locate(index.once(("next", step), lambda: index.row_index(offsets)))
        )
