"""Vanilla MTP: one module and one cache for each draft."""

import numpy as np
import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import Rows
from draftline.models.heads.head import DraftHead
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class VanillaDrafter(NetworkDrafter):
    """A decoding sequence's rows are the loop's window, after one row that is used only when every draft
    was accepted: then the window has moved on by more than its length."""

    def __init__(self, head: DraftHead, hook: str | None, window: int) -> None:
        super().__init__(head.table, head.cache_shape(window), head.make_rope, hook)
        self._head, self._window = head, window

    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        # The window holds ids, which cannot stand for the last rows of a prompt given as embeddings.
        self._prompt_ends = self._table.new_zeros(len(state.tokens), self._window + 1, self._table.shape[1])

    def _propose(self, spec: RoundSpec) -> None:
        state, head, index = self._state, self._head, self._state.index(spec)
        rows = self._locate(spec)
        given, given_next = state.given_index[:, : spec.num_tokens] if spec.given else (None, None)
        layout = self._inputs.layout(spec, rows, index.runs(index.lengths), given)
        embedded = self._with_prompt_ends(spec, rows, self._inputs.embed(spec, rows, given_next, id_shift=1))
        hidden = head.fuse(state.features[: spec.num_tokens])
        last_rows = index.constant("last rows", lambda: index.starts[1:] - 1)
        for step in range(self._window):
            number = step % len(head.modules)
            module = head.modules[number]
            output, readout = module.finish(
                module.forward(embedded, hidden, layout, self.cache.layers[step])[last_rows]
            )
            if spec.unfinished < spec.batch_size:
                self._pick(spec, head.logits(number, readout[spec.unfinished :]), head.token_ids, step)
            if step + 1 < self._window:
                embedded, hidden = embedded.roll(-1, dims=0), hidden.roll(-1, dims=0)
                embedded[last_rows], hidden[last_rows] = self._next_embeddings(spec, step), output

    def _locate(self, spec: RoundSpec) -> Rows:
        state, index = self._state, self._state.index(spec)
        prompts = [
            offsets - (chunk.remaining == 0) for offsets, chunk in zip(index.chunk_offsets, spec.chunks, strict=True)
        ]
        windows = [np.arange(-self._window - 2, -1)] * spec.decoding
        rows = state.locate(index.once("windows", lambda: index.row_index(prompts + windows)))
        is_spare = (
            index.constant("spare", lambda: np.isin(np.arange(spec.num_tokens), index.starts[len(prompts) :])) > 0
        )
        wanted = torch.where(
            is_spare,
            rows.positions == state.history.previous_lengths[rows.slots] - 1,
            rows.positions >= state.first_position[rows.slots],
        )
        return rows._replace(
            positions=torch.where(wanted, rows.positions, -1), ids=state.drafter_ids[: spec.num_tokens]
        )

    def _with_prompt_ends(self, spec: RoundSpec, rows: Rows, embedded: torch.Tensor) -> torch.Tensor:
        index, places = self._state.index(spec), (rows.positions + 1) % (self._window + 1)
        if spec.given:
            bounds = zip(index.starts, index.starts[1 : len(spec.chunks) + 1], strict=False)
            last = index.constant(
                "ends", lambda: [row for start, end in bounds for row in range(start, end)[-self._window - 1 :]]
            )
            self._prompt_ends[rows.slots[last], places[last]] = embedded[last]
        was_given = rows.positions + 1 < self._state.given_length[rows.slots]
        was_given[: spec.num_prefill_tokens] = False
        return torch.where(was_given[:, None], self._prompt_ends[rows.slots, places], embedded)

    def _next_embeddings(self, spec: RoundSpec, step: int) -> torch.Tensor:
        """Of each sequence's new draft; for an unfinished prompt, of the token that really comes there."""
        index = self._state.index(spec)
        offsets = [[step + 1 - chunk.remaining] for chunk in spec.chunks[: spec.unfinished]]
        offsets += [[step]] * (spec.batch_size - spec.unfinished)
        return self._inputs.embed(
            spec, self._state.locate(index.once(("next", step), lambda: index.row_index(offsets)))
        )
