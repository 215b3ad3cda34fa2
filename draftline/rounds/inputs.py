"""Turns located rows into a network's inputs, the same way for the target and for a drafter."""

from collections.abc import Callable

import torch

from draftline.errors import SetupError
from draftline.kernels.records import Layout, RowIndex, Rows, Runs, TreeRows
from draftline.models.rope import Rope
from draftline.plugins import load_plugin
from draftline.prompts.prompt import edit_rows
from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape

Hook = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Inputs:
    def __init__(
        self, board: Board, table: torch.Tensor, rope: Rope, hook: str | None, for_drafter: bool = False
    ) -> None:
        self._board, self._table, self._rope, self._for_drafter = board, table, rope, for_drafter
        self._hook: Hook | None = load_plugin(hook) if hook else None

    def locate(self, index: RowIndex, before_commit: bool = False, id_shift: int = 0) -> Rows:
        return self._board.locate(index, before_commit, id_shift, self._for_drafter)

    def embed(self, shape: Shape, rows: Rows, given: torch.Tensor | None = None, id_shift: int = 0) -> torch.Tensor:
        """Table rows, then the request's edits, then the rows that `given` indexes, then the operator's hook."""
        board = self._board
        embedded = board.kernels.lookup(self._table, rows.ids)
        if shape.edited:
            keys = board.edit_set[rows.slots].long() * board.spec.vocab_size + rows.ids.clamp(min=0)
            embedded = edit_rows(embedded, keys, board.edit_keys, board.edit_rows, board.edit_keep)
        if given is not None:
            embedded = torch.where(given[:, None] >= 0, board.given_rows[given], embedded)
        if self._hook is None:
            return embedded
        positions = rows.positions if not shape.tree else self._logical_positions(rows)
        if self._for_drafter:
            positions = positions + board.skipped[rows.slots]
        hooked = self._hook(rows.ids.long(), (positions + id_shift).clamp(min=0).long(), embedded)
        if hooked.shape != embedded.shape:
            raise SetupError(f"embeddings.hook returned shape {list(hooked.shape)} for rows of {list(embedded.shape)}")
        return hooked.to(embedded.dtype).contiguous()

    def layout(
        self, shape: Shape, rows: Rows, runs: Runs, given: torch.Tensor | None = None, tree: TreeRows | None = None
    ) -> Layout:
        """Call it before `embed`, whose barrier lets the kernels read the layout early."""
        board, rope_table = self._board, self._rope.table
        if shape.positioned and given is not None:
            rope_table = self._rope.at(
                torch.where(given[:, None] >= 0, board.given_positions[given], rows.rope_rows[:, None])
            )
            rows = rows._replace(rope_rows=torch.arange(len(given), dtype=torch.int32, device=given.device))
        block_table = board.draft_block_table if self._for_drafter else board.block_table
        return Layout(rows, runs, rope_table, block_table, tree, keys_by_run={})

    def layer_rows(self, shape: Shape, given: torch.Tensor | None) -> list[torch.Tensor]:
        if given is None or not shape.added_layers:
            return []
        rows = self._board.given_layer_rows[given, : shape.added_layers]
        return list(torch.where(given[:, None, None] >= 0, rows, 0).unbind(1))

    def _logical_positions(self, rows: Rows) -> torch.Tensor:
        # A node's RoPE row follows its depth. A prompt row's may be clamped, but it stands where it is stored.
        return torch.minimum(rows.rope_rows - self._board.history.rope_shift[rows.slots], rows.positions)
