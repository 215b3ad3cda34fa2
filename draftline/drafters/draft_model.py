"""Drafts with a separate language model."""

from itertools import pairwise

import numpy as np
import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import PAGE, RowIndex, Runs
from draftline.models.decoder import Decoder
from draftline.rounds.batch_state import BatchState
from draftline.rounds.layers import Layers
from draftline.rounds.spec import RoundSpec


class ModelDrafter(NetworkDrafter):
    """A twin of the target reads embedding rows and edits as the target does. Any other model reads ids,
    and passes over the prompt rows that have none it knows: they keep their place in its cache, so that
    blocks line up with the target's, but take no position and are never attended to."""

    def __init__(self, decoder: Decoder, is_twin: bool, image_token_id: int | None, hook: str | None) -> None:
        super().__init__(decoder.table, decoder.cache_shape, decoder.make_rope, hook if is_twin else None)
        self._decoder, self._is_twin = decoder, is_twin
        self._image_token_id = -1 if image_token_id is None else image_token_id

    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        self._layers = Layers.of_decoder(state, self._decoder, self.cache, self._rope.table, feature_layers=())
        self._visible = torch.ones_like(state.tokens, dtype=torch.uint8)
        self._ranks = torch.zeros_like(state.tokens)

    def _propose(self, spec: RoundSpec) -> None:
        index = self._state.index(spec)
        if spec.chunks and not self._is_twin:
            self._mark_readable_rows(spec)
        # Each run ends one token past the target's: at the token just chosen, or the prompt's next.
        offsets = [np.append(chunk, chunk[-1] + 1) for chunk in index.chunk_offsets]
        offsets += [np.arange(spec.width)] * spec.decoding
        runs = index.runs([len(run) for run in offsets])
        hidden = self._forward(spec, index.once("catch up", lambda: index.row_index(offsets)), runs, catching_up=True)
        if not spec.proposals or spec.unfinished == spec.batch_size:
            return
        hidden = hidden[index.newest_rows(self._state.report, np.array(runs.starts[1:]))]
        for step in range(spec.proposals):
            if step:
                hidden = self._forward(spec, index.drafting_index([step - 1]), index.runs([1] * len(hidden)))
            logits = hidden.new_empty(len(hidden), len(self._table), dtype=torch.float32)
            self._pick(spec, self._decoder.logits(hidden, logits), None, step)

    def _forward(self, spec: RoundSpec, row_index: RowIndex, runs: Runs, catching_up: bool = False) -> torch.Tensor:
        inputs, given = self._inputs, None
        rows = inputs.locate(row_index, before_commit=catching_up)
        if not self._is_twin:
            spec = spec._replace(edited=False)
            rows = rows._replace(rope_rows=self._ranks[rows.slots, rows.positions.clamp(min=0)])
        elif catching_up and spec.given:
            given = self._given(spec)
        layout = inputs.layout(spec, rows, runs, given)._replace(visible=None if self._is_twin else self._visible)
        return self._layers.forward(inputs.embed(spec, rows, given), layout, inputs.layer_rows(spec, given))[-1]

    def _given(self, spec: RoundSpec) -> torch.Tensor:
        starts = self._state.index(spec).starts
        own, following = self._state.given_index[:, : spec.num_tokens]
        prompts = pairwise(starts[: len(spec.chunks) + 1])
        parts = [part for start, end in prompts for part in (own[start, None], following[start:end])]
        return torch.cat([*parts, following[spec.num_prefill_tokens :]])

    def _mark_readable_rows(self, spec: RoundSpec) -> None:
        state = self._state
        slots = state.batch[: len(spec.chunks)]
        places = (state.draft_pages[slots, :, None] * PAGE + torch.arange(PAGE, device=state.device)).flatten(1)
        ids = state.tokens[slots].gather(1, places)
        is_answer = places >= state.history.previous_lengths[slots, None]
        visible = is_answer | ((ids >= 0) & (ids < len(self._table)) & (ids != self._image_token_id))
        self._visible[slots] = visible.byte()
        self._ranks[slots] = (visible.cumsum(dim=1) - 1).clamp(min=0).int()
