"""Turns located tokens into a network's inputs, the same way for the target and for a drafter."""

from collections.abc import Callable

import torch

from draftline.errors import SetupError
from draftline.kernels.records import Edits, Given, Layout, RowIndex, Rows, Runs, TreeRows
from draftline.models.rope import Rope
from draftline.plugins import load_plugin
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec

Hook = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Inputs:
    def __init__(
        self,
        state: BatchState,
        table: torch.Tensor,
        rope: Rope,
        hook: str | None,
        for_drafter: bool = False,
        with_edits: bool = True,
        scale: float | None = None,
    ) -> None:
        """The table's `scale` is the target's, unless it is given."""
        self._state, self._table, self._rope, self._for_drafter = state, table, rope, for_drafter
        self._hook: Hook | None = load_plugin(hook) if hook else None
        self._with_edits, self._scale = with_edits, scale or state.config.embedding_scale

    def locate(self, index: RowIndex, before_commit: bool = False, id_shift: int = 0) -> Rows:
        return self._state.locate(index, before_commit, id_shift, self._for_drafter)

    def embed(self, spec: RoundSpec, rows: Rows, given: torch.Tensor | None = None, id_shift: int = 0) -> torch.Tensor:
        """The table's embeddings, then the request's edits, then those that `given` indexes, then the hook."""
        state = self._state
        edits = Edits(
            rows.slots, state.edit_set, state.edit_keys, state.edit_rows, state.edit_keep, state.config.vocab_size
        )
        embedded = state.kernels.lookup(
            self._table,
            rows.ids,
            edits if self._with_edits else None,
            None if given is None else Given(given, state.given_rows),
            self._scale,
        )
        if self._hook is None:
            return embedded
        positions = rows.positions if not spec.tree else self._logical_positions(rows)
        if self._for_drafter:
            positions = positions + state.skipped[rows.slots]
        hooked = self._hook(rows.ids.long(), (positions + id_shift).clamp(min=0).long(), embedded)
        if hooked.shape != embedded.shape:
            raise SetupError(f"embeddings.hook returned shape {list(hooked.shape)} for rows of {list(embedded.shape)}")
        return hooked.to(embedded.dtype).contiguous()

    def layout(
        self, spec: RoundSpec, rows: Rows, runs: Runs, given: torch.Tensor | None = None, tree: TreeRows | None = None
    ) -> Layout:
        """Call it before `embed`, whose barrier lets the kernels read the layout early."""
        state, rope_table = self._state, self._rope.table
        if given is not None and self._rope.is_multimodal:
            positions = torch.where(given[:, None] >= 0, state.given_positions[given], rows.rope_rows[:, None])
            rope_table = self._rope.at(positions)
            rows = rows._replace(rope_rows=torch.arange(len(given), dtype=torch.int32, device=given.device))
        elif given is not None:
            rows = rows._replace(rope_rows=torch.where(given >= 0, state.given_positions[:, 0][given], rows.rope_rows))
        block_table = state.draft_block_table if self._for_drafter else state.block_table
        layout = Layout(rows, runs, rope_table, block_table, tree, memo={}, sliding_rope=self._rope.sliding_table)
        if self._for_drafter:  # Its runs may end inside a span, so it stays causal.
            return layout
        if given is not None and state.config.span_token is not None:
            layout = layout._replace(last_keys=torch.where(given >= 0, state.given_last_keys[given], rows.positions))
        return layout._replace(sliding_blocks=state.sliding_table) if state.config.window else layout

    def layer_rows(self, given: torch.Tensor | None) -> list[torch.Tensor]:
        if given is None or not self._state.config.added_layers:
            return []
        return list(torch.where(given[:, None, None] >= 0, self._state.given_layer_rows[given], 0).unbind(1))

    def _logical_positions(self, rows: Rows) -> torch.Tensor:
        # A node's RoPE row follows its depth. A prompt token's may be clamped, but it stands where it is stored.
        return torch.minimum(rows.rope_rows - self._state.history.rope_shift[rows.slots], rows.positions)
