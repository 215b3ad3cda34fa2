"""Writes what the host knows onto the batch state. In steady decoding there is nothing to write."""

import numpy as np
import torch

from draftline.engine.runner.scatter import Scatter
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.scheduler import Plan, PrefillChunk
from draftline.engine.sequence import Sequence
from draftline.kernels.noise import noise_key
from draftline.kernels.records import PAGE
from draftline.rounds.batch_state import NO_EDIT, SLOT_FIELDS, BatchState
from draftline.rounds.spec import RoundSpec


class InputUploader:
    def __init__(self, state: BatchState, edits: EditPool) -> None:
        self._state, self._edits, self._scatter = state, edits, Scatter(state.buffer)
        self._slots: list[int] = []
        self._edit_sets: set[int] = set()
        self._skipped = [0] * state.config.max_batch_size
        self._table_lengths = [0] * state.config.max_batch_size

    def upload(self, plan: Plan, spec: RoundSpec) -> None:
        state, put = self._state, self._scatter.put
        for sequence in plan.admitted:
            self._admit(sequence)
        slots = [sequence.slot for sequence in plan.sequences]
        if slots != self._slots:
            self._slots = slots
            put(state.batch, (0,), slots + [state.padding_slot] * (state.config.max_batch_size - len(slots)))
        if spec.proposals is not None:
            for sequence in plan.decoding:
                if sequence.skipped != self._skipped[sequence.slot]:
                    self._skipped[sequence.slot] = sequence.skipped
                    put(state.skipped, (sequence.slot,), [sequence.skipped])
        if spec.given:
            self._give(plan, spec)
        self._scatter.flush()

    def _admit(self, sequence: Sequence) -> None:
        state, put, request, slot = self._state, self._scatter.put, sequence.request, sequence.slot
        positions, sampling = request.prompt.position_ids, request.sampling
        temperature, top_p = np.array([sampling.temperature, sampling.top_p], dtype=np.float32).view(np.int32).tolist()
        fields = {
            "lengths": sequence.prompt_length,
            "previous_lengths": sequence.prompt_length,
            "rope_shift": 0 if positions is None else int(positions.max()) + 1 - positions.shape[1],
            "draft_limit": sequence.draft_limit,
            "top_k": min(sampling.top_k, state.config.vocab_size),
            "temperature": temperature,
            "top_p": top_p,
            "edit_set": sequence.edit_set,
            "first_position": sequence.usage.reused_blocks * PAGE,
            "given_length": sequence.given_length,
            "skipped": sequence.skipped,
        }
        self._skipped[slot] = sequence.skipped
        put(state.slot_fields, (0, slot), [fields[name] for name in SLOT_FIELDS], axis=0)
        drafts = request.client_drafts.ids if request.client_drafts else ()
        put(state.tokens, (slot, 0), [*request.prompt.ids.tolist(), *drafts, *[-1] * (state.config.max_drafts + 1)])
        blocks, pages = sequence.blocks, sequence.draft_pages
        length = max(len(blocks), self._table_lengths[slot])  # Far enough to clear the slot's previous tables.
        self._table_lengths[slot] = len(blocks)
        for kind, table in enumerate((blocks, [blocks[page] for page in pages], pages)):
            put(state.tables, (kind, slot, 0), table + [0] * (length - len(table)))
        if sampling.temperature:
            state.noise_keys[slot].fill_(noise_key(sampling.seed, sequence.index))
        if sequence.edit_set and sequence.edit_set not in self._edit_sets:
            self._write_edits()

    def _write_edits(self) -> None:
        state, sets = self._state, self._edits.sets()
        self._edit_sets = set(sets)
        state.edit_keys.fill_(NO_EDIT)
        _write(
            state.edit_keys, torch.cat([number * state.config.vocab_size + edits.ids for number, edits in sets.items()])
        )
        _write(state.edit_rows, torch.cat([edits.rows for edits in sets.values()]))
        _write(state.edit_keep, torch.cat([edits.keep for edits in sets.values()]))

    def _give(self, plan: Plan, spec: RoundSpec) -> None:
        """Copies each chunk's embedding rows, and the one after them, which drafters pair with its last."""
        state = self._state
        prefills = plan.prefills or [
            PrefillChunk(s, s.num_computed_tokens, s.num_computed_tokens + spec.width) for s in plan.decoding
        ]
        index = np.full((2, spec.num_tokens), -1)
        row = entry = 0
        for sequence, start, end in prefills:
            prompt, given = sequence.request.prompt, slice(start, min(end + 1, sequence.given_length))
            count = max(given.stop - start, 0)
            if count and prompt.rows is not None:
                entries = np.pad(np.arange(entry, entry + count), (0, end - start + 1 - count), constant_values=-1)
                index[:, row : row + end - start] = entries[:-1], entries[1:]
                _write(state.given_rows[entry:], prompt.rows[given])
                if spec.positioned:
                    plain = np.arange(start, given.stop)[:, None].repeat(3, axis=1)
                    _write(
                        state.given_positions[entry:],
                        plain if prompt.position_ids is None else prompt.position_ids.T[given],
                    )
                if spec.added_layers:
                    state.given_layer_rows[entry : entry + count].zero_()
                if prompt.layer_rows is not None:
                    _write(
                        state.given_layer_rows[entry:, : len(prompt.layer_rows)],
                        prompt.layer_rows.transpose(0, 1)[given],
                    )
            row, entry = row + end - start, entry + count
        for kind, entries_by_row in enumerate(index.tolist()):
            self._scatter.put(state.given_index, (kind, 0), entries_by_row)


def _write(destination: torch.Tensor, values: torch.Tensor | np.ndarray) -> None:
    """Fills the start of `destination` without waiting for the device."""
    source = values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
    if destination.is_cuda:
        source = torch.empty(source.shape, dtype=destination.dtype, pin_memory=True).copy_(source)
    destination[: len(source)].copy_(source, non_blocking=True)
