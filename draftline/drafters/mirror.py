"""Lets a drafter run on another device than the batch state's."""

import dataclasses
from contextlib import nullcontext

import torch

from draftline.devices import dtype_name
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec
from draftline.rounds.stages import CacheCost, Drafter

_SMALL = ("slot_fields", "noise_keys", "entries", "report")
_GIVEN = ("given_rows", "given_positions", "given_layer_rows")
_EDITS = ("edit_keys", "edit_keep", "edit_rows")


class MirroredDrafter:
    """Copies what the round uses to a batch state on the drafter's device, and the drafts back."""

    def __init__(self, drafter: Drafter, device: torch.device, dtype: torch.dtype) -> None:
        self._drafter, self._device, self._dtype = drafter, device, dtype
        self._on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def cache_cost(self) -> CacheCost:
        return self._drafter.cache_cost()

    def attach(self, state: BatchState, blocks: int) -> None:
        config = dataclasses.replace(state.config, dtype=dtype_name(self._dtype), max_adapters=0)
        self._source = state
        self._mirror = BatchState(config, torch.empty(config.nbytes, dtype=torch.uint8, device=self._device)).clear()
        self._drafter.attach(self._mirror, blocks)

    def propose(self, spec: RoundSpec) -> None:
        source, mirror = self._source, self._mirror
        self._copy(_SMALL, None)
        self._copy(("features", "drafter_ids"), spec.num_tokens)
        if spec.has_prefill:
            self._copy(("given_index",), None)
            self._copy(_GIVEN, spec.num_tokens + spec.batch_size)
            if not torch.equal(source.edit_keys.to(self._device), mirror.edit_keys):
                self._copy(_EDITS, None)
        here, there = (state.run_table.slots[: spec.batch_size] for state in (source, mirror))
        mirror.tokens[there] = source.tokens[here].to(self._device)
        mirror.tables[:, there] = source.tables[:, here].to(self._device)
        with self._on_device:
            self._drafter.propose(spec)
        source.tokens[here] = mirror.tokens[there].to(source.device)

    def _copy(self, names: tuple[str, ...], count: int | None) -> None:
        for name in names:
            getattr(self._mirror, name)[:count].copy_(getattr(self._source, name)[:count])
