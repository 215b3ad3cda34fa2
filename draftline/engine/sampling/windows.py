"""Vanilla MTP's windows: each sequence's latest tokens, beside the target's hidden states for them."""

import torch

import draftline_ops
from draftline.engine.sequence import Sequence
from draftline.kernels.records import upload
from draftline.rounds.batch_state import BatchState
from draftline.rounds.packing import Packing
from draftline.rounds.spec import RoundSpec


class Windows:
    """The ops take the number of prefills as an argument, which a graph would fix. So prefills and decodes get a
    call each, in which the others have the padding slot's window."""

    def __init__(self, state: BatchState, length: int) -> None:
        self._state, self._length = state, length
        self._hidden = state.features.new_zeros(len(state.tokens), length, state.features.shape[1])
        self._ids = state.tokens.new_zeros(len(state.tokens), length)
        addresses = [[window.data_ptr() for window in windows] for windows in (self._hidden, self._ids)]
        self._addresses = upload(addresses, state.device, torch.int64)

    def admit(self, sequence: Sequence) -> None:
        self._hidden[sequence.slot].zero_()
        self._ids[sequence.slot].zero_()

    def advance(self, spec: RoundSpec, accepted: torch.Tensor, counts: torch.Tensor) -> None:
        """Slides the windows, and leaves the drafter's inputs for decodes in `drafter_ids` and `features`."""
        state, count = self._state, spec.batch_size
        packing, slots = state.packing(spec), state.batch[:count]
        ids = state.locate(packing.rows).ids
        if spec.has_prefill:
            self._slide_prefills(spec, packing, ids, counts)
            slots = torch.where(packing.table.is_decoding[:-1] > 0, slots, state.padding_slot)
        ids, features = packing.gather(ids), packing.gather(state.features)
        lengths = state.index(spec).constant("widths", lambda: [spec.width] * count)
        addresses, sizes = self._addresses_of(slots), (self._length, count, 0, features.shape[1])
        next_ids, hidden = torch.empty_like(ids), torch.empty_like(features)
        draftline_ops.update_windows(ids, lengths, features, *addresses, counts, *sizes)
        draftline_ops.prepare_drafter_inputs(
            ids, lengths, *addresses, features, accepted, counts, next_ids, hidden, *sizes
        )

        # A run's first token stays, with the id that follows it, ahead of the window.
        for by_token, first, windows in (
            (state.drafter_ids, accepted[:, :1], next_ids),
            (state.features, features[:: spec.width, None], hidden),
        ):
            packing.scatter(by_token, torch.cat([first, windows[: count * self._length].unflatten(0, (count, -1))], 1))

    def _slide_prefills(self, spec: RoundSpec, packing: Packing, ids: torch.Tensor, counts: torch.Tensor) -> None:
        state, runs, count = self._state, packing.table, spec.batch_size
        addresses = self._addresses_of(torch.where(runs.is_decoding > 0, state.padding_slot, runs.slots)[:-1])
        # The op takes no empty runs, so each entry of padding gets one of the spare tokens.
        ids, features = torch.nn.functional.pad(ids, (0, count)), state.features[: spec.num_tokens + count]
        sizes = self._length, count, count, features.shape[1]
        draftline_ops.update_windows(ids, runs.lengths[:-1].clamp(min=1), features, *addresses, counts, *sizes)

    def _addresses_of(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._addresses[0][slots], self._addresses[1][slots]
