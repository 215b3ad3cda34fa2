"""Vanilla MTP's windows: each sequence's latest tokens, beside the target's rows for them."""

import torch

import draftline_ops
from draftline.engine.sequence import Sequence
from draftline.kernels.records import upload
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class Windows:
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
        """Slides the windows, and leaves the drafter's inputs in `drafter_ids` and `features`."""
        state, index = self._state, self._state.index(spec)
        if spec.unfinished:  # What follows an unfinished prompt is its next token, not the target's guess.
            accepted[: spec.unfinished, 0] = state.locate(index.choices).ids[: spec.unfinished]
        ids, features = state.locate(index.rows).ids, state.features[: spec.num_tokens]
        lengths = index.constant("lengths", lambda: index.lengths)
        slots = state.batch[: spec.batch_size]
        addresses = self._addresses[0][slots], self._addresses[1][slots]
        sizes = self._length, spec.batch_size, len(spec.chunks), features.shape[1]
        next_ids, hidden = torch.empty_like(ids), torch.empty_like(features)
        draftline_ops.update_windows(ids, lengths, features, *addresses, counts, *sizes)
        draftline_ops.prepare_drafter_inputs(
            ids, lengths, *addresses, features, accepted, counts, next_ids, hidden, *sizes
        )

        # A decoding sequence's first row stays, with the token that follows it, ahead of its window.
        prompts, windows = spec.num_prefill_tokens, slice(spec.num_prefill_tokens, spec.num_tokens - spec.decoding)
        state.drafter_ids[:prompts] = next_ids[:prompts]
        if spec.decoding:
            decoding_ids = state.drafter_ids[prompts : spec.num_tokens].view(spec.decoding, spec.width)
            decoding_ids[:, 0] = accepted[len(spec.chunks) :, 0]
            decoding_ids[:, 1:] = next_ids[windows].view(spec.decoding, -1)
            features[prompts:].unflatten(0, decoding_ids.shape)[:, 1:] = hidden[windows].unflatten(
                0, (spec.decoding, -1)
            )
