"""Writes what the host knows onto the batch state. In steady decoding that is a new block now and then."""

from array import array

import numpy as np
import torch

from draftline.engine.runner.scatter import Scatter, words, write
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.scheduler import Plan, PrefillChunk
from draftline.engine.sequence import Mark, Sequence
from draftline.kernels.adapters import RANK_STEP
from draftline.kernels.noise import noise_key
from draftline.kernels.records import PAGE
from draftline.models.adapters.adapter import Adapter
from draftline.rounds.batch_config import PASSAGE_TOKENS, SLOT_FIELDS
from draftline.rounds.batch_state import NO_EDIT, PADDING_LENGTH, BatchState
from draftline.rounds.spec import RoundSpec

_POLLS_FOR_MASKS = 2048
"""A round of guided sequences alone has nothing better to do than wait for their masks. This is a few milliseconds."""
_NO_PASSAGE = array("i", [PASSAGE_TOKENS])
"""No match is that long."""


class InputUploader:
    def __init__(self, state: BatchState, scatter: Scatter, edits: EditPool) -> None:
        self._state, self._scatter, self._edits = state, scatter, edits
        self._tokens, self._fields = scatter.table(state.tokens), scatter.table(state.slot_fields.T)
        self._blocks, self._draft_blocks, self._draft_pages = map(scatter.table, state.tables)
        self._noise_keys = scatter.table(state.noise_keys[:, None].view(torch.int32))
        self._entry_table, self._patience = scatter.table(state.entries), scatter.table(state.guide_patience[None])
        self._passages = scatter.table(state.passages)
        self._entries: list[tuple[int, int, int, int, int]] = []
        self._edit_sets: set[int] = set()
        self._adapter_digests: dict[int, bytes] = {}
        self._table_lengths = [0] * state.config.max_batch_size
        self._sliding_blocks, self._sliding_lengths = scatter.table(state.sliding_table), [*self._table_lengths]
        self._marks = [Mark()] * state.config.max_batch_size
        self._given_tokens = 0
        """How much of `given_index` may name an embedding."""

    def upload(self, plan: Plan, spec: RoundSpec) -> None:
        lengths = self._table_lengths
        for sequence in plan.admitted:
            self._admit(sequence)
        for sequence in plan.decoding:
            if (known := lengths[sequence.slot]) < len(sequence.blocks):
                added, lengths[sequence.slot] = sequence.blocks[known:], len(sequence.blocks)
                self._blocks.put(sequence.slot, added, known)
                self._draft_blocks.put(sequence.slot, added, len(sequence.draft_pages) - len(added))
        for sequence in plan.sequences if self._state.config.snapshots else ():
            if sequence.mark != self._marks[sequence.slot]:
                self._marks[sequence.slot] = sequence.mark
                self._fields.put(sequence.slot, sequence.mark, SLOT_FIELDS.index("mark"))
        for sequence in plan.sequences if self._state.config.window else ():
            known, self._sliding_lengths[sequence.slot] = (
                self._sliding_lengths[sequence.slot],
                len(sequence.sliding_blocks),
            )
            self._sliding_blocks.put(sequence.slot, sequence.sliding_blocks[known:], known)
        for entry, passage in enumerate(plan.passages or ()):
            self._passages.put(entry, passage or _NO_PASSAGE)
        self._list_entries(plan, spec)
        if spec.given:
            self._give(plan, spec)
        self._scatter.flush()

    def _list_entries(self, plan: Plan, spec: RoundSpec) -> None:
        padding, width = self._state.padding_slot, spec.width
        entries = []
        for chunk in plan.prefills:
            s, start, end = chunk
            entries.append((s.slot if chunk.is_last else padding, s.slot, end - start, start - len(s.prefill_ids), 0))
        entries += [(sequence.slot, sequence.slot, width, -1, 1) for sequence in plan.decoding]
        if entries == self._entries and not plan.admitted:
            return
        stale, self._entries = len(self._entries) - len(entries), entries
        for row, values in enumerate(zip(*entries, *[(padding, padding, 0, PADDING_LENGTH, 0)] * stale, strict=True)):
            self._entry_table.put(row, values)
        self._patience.put(0, [_POLLS_FOR_MASKS * all(s.guide for s in plan.sequences)])

    def _admit(self, sequence: Sequence) -> None:
        state, request, slot = self._state, sequence.request, sequence.slot
        positions, sampling = request.prompt.position_ids, request.sampling
        blocks, pages = sequence.blocks, sequence.draft_pages
        temperature, top_p, min_p = words("f", sampling.temperature, sampling.top_p, sampling.min_p)
        fields = {
            "lengths": len(sequence.prefill_ids),
            "previous_lengths": len(sequence.prefill_ids),
            "rope_shift": 0 if positions is None else int(positions.max()) + 1 - positions.shape[1],
            "draft_limit": sequence.draft_limit,
            "top_k": min(sampling.top_k, state.config.vocab_size),
            "temperature": temperature,
            "top_p": top_p,
            "min_p": min_p,
            "edit_set": sequence.edit_set,
            "first_position": sequence.num_cached_tokens,
            "given_length": sequence.given_length,
            "skipped": (len(blocks) - len(pages)) * PAGE,
            "held": sequence.num_cached_tokens,
            "source_row": sequence.source_row,
            "mark": sequence.mark.position,
            "mark_row": sequence.mark.row,
            "adapter": sequence.adapter_number,
        }
        self._marks[slot] = sequence.mark
        self._fields.put(slot, [fields[name] for name in SLOT_FIELDS])
        text = array("i", sequence.prefill_ids.tobytes())
        text.extend([*(request.client_drafts.ids if request.client_drafts else ()), *[-1] * (state.config.widest + 1)])
        self._tokens.put(slot, text)
        self._blocks.put(slot, blocks)
        self._draft_blocks.put(slot, [blocks[page] for page in pages])
        self._draft_pages.put(slot, pages)
        self._table_lengths[slot], self._sliding_lengths[slot] = len(blocks), sequence.passed_pages
        if sampling.temperature:
            self._noise_keys.put(slot, words("q", noise_key(sampling.seed, sequence.index)))
        if sequence.edit_set and sequence.edit_set not in self._edit_sets:
            self._write_edits()
        if sequence.adapter and self._adapter_digests.get(sequence.adapter_number) != sequence.adapter.digest:
            self._write_adapter(sequence.adapter_number, sequence.adapter)

    def _write_adapter(self, number: int, adapter: Adapter) -> None:
        """In the stream's order, so rounds in flight still find the one that was there."""
        self._adapter_digests[number], room = adapter.digest, self._state.adapter_weights[number - 1]
        room[: len(adapter.weights)].copy_(adapter.weights, non_blocking=True)
        start = (number - 1) * len(room) // RANK_STEP
        write(self._state.adapter_places[number], adapter.places + torch.tensor([start, 0]))

    def _write_edits(self) -> None:
        state, sets = self._state, self._edits.sets()
        self._edit_sets = set(sets)
        state.edit_keys.fill_(NO_EDIT)
        write(
            state.edit_keys, torch.cat([number * state.config.vocab_size + each.ids for number, each in sets.items()])
        )
        write(state.edit_rows, torch.cat([edits.rows for edits in sets.values()]))
        write(state.edit_keep, torch.cat([edits.keep for edits in sets.values()]))

    def _give(self, plan: Plan, spec: RoundSpec) -> None:
        """Copies each chunk's given embeddings, and the one after them, which drafters pair with its last."""
        chunks = plan.prefills or [
            PrefillChunk(s, s.num_computed_tokens, s.num_computed_tokens + spec.width) for s in plan.decoding
        ]
        if not self._given_tokens and all(start >= sequence.given_length for sequence, start, _ in chunks):
            return
        index = np.full((2, max(spec.num_tokens, self._given_tokens)), -1, dtype=np.int32)
        first = self._given_tokens = 0
        for entry, (sequence, start, end) in enumerate(chunks):
            if (count := min(end + 1, sequence.given_length) - start) > 0:
                own = min(count, end - start)
                index[0, first : first + own] = first + entry + np.arange(own)
                index[1, first : first + count - 1] = first + entry + np.arange(1, count)
                self._write_given(sequence, slice(start, start + count), first + entry)
                self._given_tokens = first + own
            first += end - start
        for destination, places in zip(self._state.given_index, torch.from_numpy(index), strict=True):
            write(destination, places)

    def _write_given(self, sequence: Sequence, given: slice, place: int) -> None:
        state, prompt = self._state, sequence.request.prompt
        assert prompt.rows is not None
        write(state.given_rows[place:], prompt.rows[given])
        plain = np.arange(given.start, given.stop)[:, None].repeat(3, axis=1)
        positions = plain if prompt.position_ids is None else prompt.position_ids.T[given]
        write(state.given_positions[place:], torch.tensor(positions))
        if state.config.span_token is not None:
            write(state.given_last_keys[place:], torch.from_numpy(prompt.last_keys(given.start, given.stop)))
        if state.config.added_layers:
            state.given_layer_rows[place : place + len(positions)].zero_()
        if prompt.layer_rows is not None:
            write(state.given_layer_rows[place:, : len(prompt.layer_rows)], prompt.layer_rows.transpose(0, 1)[given])
