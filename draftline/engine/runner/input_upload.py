"""Writes what the host knows onto the board. In steady decoding there is nothing to write."""

import numpy as np
import torch

from draftline.engine.runner.scatter import Scatter
from draftline.engine.scheduling.edit_pool import EditPool
from draftline.engine.scheduling.scheduler import Plan, Reading
from draftline.engine.sequence import Sequence
from draftline.kernels.noise import noise_key
from draftline.kernels.records import PAGE
from draftline.rounds.batch_state import NO_EDIT, SLOT_FIELDS, Board
from draftline.rounds.spec import Shape


class Stager:
    def __init__(self, board: Board, edits: EditPool) -> None:
        self._board, self._edits, self._scatter = board, edits, Scatter(board.buffer)
        self._slots: list[int] = []
        self._edit_sets: set[int] = set()
        self._skipped = [0] * board.spec.max_batch_size
        self._table_lengths = [0] * board.spec.max_batch_size

    def stage(self, plan: Plan, shape: Shape) -> None:
        board, put = self._board, self._scatter.put
        for sequence in plan.admitted:
            self._admit(sequence)
        slots = [sequence.slot for sequence in plan.sequences]
        if slots != self._slots:
            self._slots = slots
            put(board.batch, (0,), slots + [board.padding_slot] * (board.spec.max_batch_size - len(slots)))
        if shape.proposals is not None:
            for sequence in plan.generating:
                if sequence.skipped != self._skipped[sequence.slot]:
                    self._skipped[sequence.slot] = sequence.skipped
                    put(board.skipped, (sequence.slot,), [sequence.skipped])
        if shape.given:
            self._give(plan, shape)
        self._scatter.flush()

    def _admit(self, sequence: Sequence) -> None:
        board, put, request, slot = self._board, self._scatter.put, sequence.request, sequence.slot
        positions, sampling = request.prompt.position_ids, request.sampling
        temperature, top_p = np.array([sampling.temperature, sampling.top_p], dtype=np.float32).view(np.int32).tolist()
        fields = {
            "lengths": sequence.prompt_length,
            "previous_lengths": sequence.prompt_length,
            "rope_shift": 0 if positions is None else int(positions.max()) + 1 - positions.shape[1],
            "draft_limit": sequence.draft_limit,
            "top_k": min(sampling.top_k, board.spec.vocab_size),
            "temperature": temperature,
            "top_p": top_p,
            "edit_set": sequence.edit_set,
            "first_position": sequence.usage.reused_blocks * PAGE,
            "given_length": sequence.given_length,
            "skipped": sequence.skipped,
        }
        self._skipped[slot] = sequence.skipped
        put(board.slot_fields, (0, slot), [fields[name] for name in SLOT_FIELDS], axis=0)
        drafts = request.client_drafts.ids if request.client_drafts else ()
        put(board.tokens, (slot, 0), [*request.prompt.ids.tolist(), *drafts, *[-1] * (board.spec.max_drafts + 1)])
        blocks, pages = sequence.blocks, sequence.draft_pages
        length = max(len(blocks), self._table_lengths[slot])  # Far enough to clear the slot's previous tables.
        self._table_lengths[slot] = len(blocks)
        for kind, table in enumerate((blocks, [blocks[page] for page in pages], pages)):
            put(board.tables, (kind, slot, 0), table + [0] * (length - len(table)))
        if sampling.temperature:
            board.noise_keys[slot].fill_(noise_key(sampling.seed, sequence.index))
        if sequence.edit_set and sequence.edit_set not in self._edit_sets:
            self._write_edits()

    def _write_edits(self) -> None:
        board, sets = self._board, self._edits.sets()
        self._edit_sets = set(sets)
        board.edit_keys.fill_(NO_EDIT)
        _write(
            board.edit_keys, torch.cat([number * board.spec.vocab_size + edits.ids for number, edits in sets.items()])
        )
        _write(board.edit_rows, torch.cat([edits.rows for edits in sets.values()]))
        _write(board.edit_keep, torch.cat([edits.keep for edits in sets.values()]))

    def _give(self, plan: Plan, shape: Shape) -> None:
        """Copies each chunk's embedding rows, and the one after them, which drafters pair with its last."""
        board = self._board
        readings = plan.readings or [Reading(s, s.read, s.read + shape.width) for s in plan.generating]
        index = np.full((2, shape.rows), -1)
        row = entry = 0
        for sequence, start, end in readings:
            prompt, given = sequence.request.prompt, slice(start, min(end + 1, sequence.given_length))
            count = max(given.stop - start, 0)
            if count and prompt.rows is not None:
                entries = np.pad(np.arange(entry, entry + count), (0, end - start + 1 - count), constant_values=-1)
                index[:, row : row + end - start] = entries[:-1], entries[1:]
                _write(board.given_rows[entry:], prompt.rows[given])
                if shape.positioned:
                    plain = np.arange(start, given.stop)[:, None].repeat(3, axis=1)
                    _write(
                        board.given_positions[entry:],
                        plain if prompt.position_ids is None else prompt.position_ids.T[given],
                    )
                if shape.added_layers:
                    board.given_layer_rows[entry : entry + count].zero_()
                if prompt.layer_rows is not None:
                    _write(
                        board.given_layer_rows[entry:, : len(prompt.layer_rows)],
                        prompt.layer_rows.transpose(0, 1)[given],
                    )
            row, entry = row + end - start, entry + count
        for kind, entries_by_row in enumerate(index.tolist()):
            self._scatter.put(board.given_index, (kind, 0), entries_by_row)


def _write(destination: torch.Tensor, values: torch.Tensor | np.ndarray) -> None:
    """Fills the start of `destination` without waiting for the device."""
    source = values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
    if destination.is_cuda:
        source = torch.empty(source.shape, dtype=destination.dtype, pin_memory=True).copy_(source)
    destination[: len(source)].copy_(source, non_blocking=True)
