"""Vanilla MTP: one module and one cache for each draft."""

from typing import NamedTuple

import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import RowIndex, Rows
from draftline.models.heads.head import DraftHead
from draftline.rounds.batch_state import BatchState
from draftline.rounds.packing import Packing
from draftline.rounds.spec import RoundSpec


class _Runs(NamedTuple):
    """What follows from a packing. Offsets count from the lengths after the commit."""

    rows: RowIndex
    is_decoding: torch.Tensor
    is_spare: torch.Tensor
    is_last: torch.Tensor
    entries: torch.Tensor
    last_tokens: torch.Tensor
    following: RowIndex
    """By entry: the second token after the run's last, which is the first draft unless the prefill goes on."""


class VanillaDrafter(NetworkDrafter):
    """A decoding sequence's run is the loop's window, after one spare token that is used only when every draft
    was accepted: then the window has moved on by more than its length."""

    def __init__(self, head: DraftHead, hook: str | None, window: int) -> None:
        super().__init__(head.table, head.cache_shape(window), head.make_rope, hook)
        self._head, self._window = head, window

    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        # The window holds ids, which cannot stand for the end of a prompt given as embeddings.
        self._prompt_ends = self._table.new_zeros(len(state.tokens), self._window + 1, self._table.shape[1])

    def _propose(self, spec: RoundSpec) -> None:
        state, head = self._state, self._head
        packing = state.packing(spec, after_commit=True)
        runs = packing.once("windows", lambda: self._runs(packing))
        rows = self._locate(spec, runs)
        given, given_next = state.given_index[:, : spec.num_tokens] if spec.given else (None, None)
        layout = self._inputs.layout(spec, rows, packing.chain_runs, given)
        embedded = self._inputs.embed(spec, rows, given_next, id_shift=1)
        embedded = self._with_prompt_ends(spec, packing, runs, rows, embedded)
        hidden = head.fuse(state.features[: spec.num_tokens])
        for step in range(self._window):
            number = step % len(head.modules)
            module = head.modules[number]
            outputs = module.forward(embedded, hidden, [layout], [self.cache.layers[step]])
            output, readout = module.finish(outputs.index_select(0, runs.last_tokens))
            self._pick(spec, head.logits(number, readout), head.token_ids, step)
            if step + 1 < self._window:
                offsets = runs.following.offsets + step
                following = state.locate(runs.following._replace(offsets=offsets, logical_offsets=offsets))
                embedded, hidden = (
                    torch.where(runs.is_last, newest[runs.entries], earlier.roll(-1, dims=0))
                    for earlier, newest in ((embedded, self._inputs.embed(spec, following)), (hidden, output))
                )

    def _runs(self, packing: Packing) -> _Runs:
        table, entries = packing.table, packing.entries
        past_end = table.offsets + table.lengths
        # The commit has moved a finished prefill's length on by one.
        shifts = torch.where(table.is_decoding > 0, self._window + 1, (past_end == 0).int())
        offsets, after = packing.offsets - shifts[entries], (past_end - shifts + 1)[:-1]
        is_decoding = table.is_decoding[entries] > 0
        return _Runs(
            RowIndex(table.slots, entries, offsets, offsets),
            is_decoding,
            is_spare=is_decoding & (packing.within == 0),
            is_last=(packing.within == table.lengths[entries] - 1)[:, None],
            entries=entries.clamp(max=len(after) - 1),
            last_tokens=packing.logit_tokens[:, -1].contiguous(),
            following=RowIndex(table.slots, torch.arange(len(after), device=after.device).int(), after, after),
        )

    def _locate(self, spec: RoundSpec, runs: _Runs) -> Rows:
        state = self._state
        rows = state.locate(runs.rows, id_shift=1)
        wanted = torch.where(
            runs.is_spare,
            rows.positions == state.history.previous_lengths[rows.slots] - 1,
            rows.positions >= state.first_position[rows.slots],
        )
        ids = torch.where(runs.is_decoding, state.drafter_ids[: spec.num_tokens], rows.ids)
        return rows._replace(positions=torch.where(wanted, rows.positions, -1), ids=ids)

    def _with_prompt_ends(
        self, spec: RoundSpec, packing: Packing, runs: _Runs, rows: Rows, embedded: torch.Tensor
    ) -> torch.Tensor:
        state, places = self._state, (rows.positions + 1) % (self._window + 1)
        if spec.has_prefill:
            table = packing.table
            back = torch.arange(self._window + 1, dtype=torch.int32, device=state.device)
            last = (runs.last_tokens[:, None] - back).clamp(min=0)
            is_own = (back < table.lengths[:-1, None]) & (table.is_decoding[:-1, None] == 0)
            self._prompt_ends[torch.where(is_own, rows.slots[last], state.padding_slot), places[last]] = embedded[last]
        was_given = runs.is_decoding & (rows.positions + 1 < state.given_length[rows.slots])
        return torch.where(was_given[:, None], self._prompt_ends[rows.slots, places], embedded)
