"""Drafts with a separate language model."""

import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import PAGE, Rows, Runs
from draftline.models.decoder import Decoder
from draftline.rounds.batch_state import BatchState
from draftline.rounds.inputs import Inputs
from draftline.rounds.packing import Packing, RunTable
from draftline.rounds.spec import RoundSpec


class ModelDrafter(NetworkDrafter):
    """A twin of the target reads embeddings and edits as the target does. Any other model reads ids, and passes
    over the prompt's positions that have none it knows: they keep their place in its cache, so that blocks line
    up with the target's, but take no position and are never attended to."""

    def __init__(self, decoder: Decoder, is_twin: bool, image_token_id: int | None, hook: str | None) -> None:
        super().__init__(decoder.table, decoder.cache_shape, decoder.make_rope, hook)
        self._decoder, self._is_twin = decoder, is_twin
        self._image_token_id = -1 if image_token_id is None else image_token_id

    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        if not self._is_twin:
            scale = self._decoder.embedding_scale
            self._inputs = Inputs(state, self._table, self._rope, None, for_drafter=True, with_edits=False, scale=scale)
        self._visible = torch.ones_like(state.tokens, dtype=torch.uint8)
        self._ranks = torch.zeros_like(state.tokens)

    def _propose(self, spec: RoundSpec) -> None:
        state, index, given = self._state, self._state.index(spec), None
        targets = state.packing(spec, after_commit=True)
        packing = targets.once("one further", lambda: _one_further(spec, targets))
        rows = self._inputs.locate(packing.chain_rows, before_commit=True)
        if spec.has_prefill and self._is_twin:  # With one more in each prefill, a token's number is its place.
            is_given = rows.positions + state.skipped[rows.slots] < state.given_length[rows.slots]
            given = torch.where(is_given & (rows.positions >= 0), packing.numbers, -1)
        elif spec.has_prefill:
            self._mark_readable(targets.table)
        hidden = self._forward(spec, rows, packing.chain_runs, given)
        for step in range(spec.proposals or 0):
            if step:
                rows = self._inputs.locate(index.drafting_index([step - 1]))
                hidden = self._forward(spec, rows, index.runs([1] * spec.batch_size))
            else:
                hidden = hidden.index_select(0, packing.newest_tokens(state.report))
            logits = hidden.new_empty(len(hidden), len(self._table), dtype=torch.float32)
            self._pick(spec, self._decoder.logits(hidden, logits), None, step)

    def _forward(self, spec: RoundSpec, rows: Rows, runs: Runs, given: torch.Tensor | None = None) -> torch.Tensor:
        inputs = self._inputs
        if not self._is_twin:
            rows = rows._replace(rope_rows=self._ranks[rows.slots, rows.positions.clamp(min=0)])
        layout = inputs.layout(spec, rows, runs, given)._replace(visible=None if self._is_twin else self._visible)
        added = inputs.layer_rows(given)
        return self._decoder.forward(inputs.embed(spec, rows, given), layout, self.cache, added, feature_layers=())[-1]

    def _mark_readable(self, runs: RunTable) -> None:
        state = self._state
        slots = torch.where(runs.is_decoding > 0, state.padding_slot, runs.slots)[:-1]
        if state.device.type == "cpu":  # It can afford to look, and not to do the work for padding.
            slots = slots[slots != state.padding_slot]
        cells = torch.arange(state.config.capacity, dtype=torch.int32, device=state.device)
        ids = state.tokens[slots[:, None], state.draft_pages[slots][:, cells // PAGE] * PAGE + cells % PAGE]
        is_answer = cells >= (state.history.previous_lengths - state.skipped)[slots, None]
        visible = is_answer | ((ids >= 0) & (ids < len(self._table)) & (ids != self._image_token_id))
        self._visible[slots] = visible.byte()
        self._ranks[slots] = (visible.cumsum(dim=1, dtype=torch.int32) - 1).clamp(min=0)


def _one_further(spec: RoundSpec, packing: Packing) -> Packing:
    """Each run ends one token past the target's: at the token just chosen, or the prompt's next."""
    runs = packing.table
    lengths = runs.lengths + (runs.lengths > 0) * (1 - runs.is_decoding)
    return packing.changed(runs._replace(lengths=lengths, offsets=runs.offsets + runs.is_decoding), spec.batch_size)
