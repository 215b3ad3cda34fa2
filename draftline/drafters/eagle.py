"""Drafts a chain by running one module again and again (MTP-Eagle, EAGLE, EAGLE-3)."""

from collections.abc import Sequence

import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import Layout
from draftline.models.heads.head import DraftHead
from draftline.rounds.batch_state import BatchState
from draftline.rounds.layers import Layers
from draftline.rounds.spec import RoundSpec


class EagleDrafter(NetworkDrafter):
    def __init__(self, head: DraftHead, hook: str | None) -> None:
        super().__init__(head.table, head.cache_shape(1), head.make_rope, hook)
        self._head, self._module = head, head.modules[0]

    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        self._layers = Layers(state, self._read_features, self._rope.table)
        self._newest = torch.zeros(state.config.max_batch_size, state.config.hidden_size, device=state.device)
        """The module's output for each drafting sequence's last accepted token."""

    def _propose(self, spec: RoundSpec) -> None:
        state, index = self._state, self._state.index(spec)
        embedded, layout = self._following_tokens(spec)
        features, count = state.features[: spec.num_tokens], spec.batch_size - spec.unfinished
        if not (spec.proposals and count):
            self._module.remember(embedded, self._head.fuse(features), layout, self.cache.layers[0])
            return
        (output,) = self._layers.forward(embedded, layout, [features])
        torch.index_select(output, 0, index.newest_rows(state.report, index.starts[1:]), out=self._newest[:count])
        if state.graphs.can_start and not spec.unfinished:
            # From here on a prompt that has been read is like any other sequence, so the spec recurs.
            count = state.config.padded_batch(count)
            spec = RoundSpec((), count, spec.drafts, spec.proposals, spec.tree, spec.sampled, spec.edited)
        state.graphs.run("draft steps", spec, lambda steps: self._draft(steps, self._newest[:count]))

    def _following_tokens(self, spec: RoundSpec) -> tuple[torch.Tensor, Layout]:
        """The token after each of the target's rows, to pair with it. Rejected rows are overwritten later."""
        state, inputs, index = self._state, self._inputs, self._state.index(spec)
        rows = inputs.locate(index.chain_rows, before_commit=True, id_shift=1)
        given, given_next = state.given_index[:, : spec.num_tokens] if spec.given else (None, None)
        layout = inputs.layout(spec, rows, index.runs(index.lengths), given)
        return inputs.embed(spec, rows, given_next, id_shift=1), layout

    def _read_features(
        self, embedded: torch.Tensor, layout: Layout, features: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        return [self._module.forward(embedded, self._head.fuse(*features), layout, self.cache.layers[0])]

    def _draft(self, spec: RoundSpec, output: torch.Tensor) -> None:
        inputs, index = self._inputs, self._state.index(spec)
        for step in range(spec.proposals or 0):
            hidden, readout = self._module.finish(output)
            self._pick(spec, self._head.logits(0, readout), self._head.token_ids, step)
            if step + 1 != spec.proposals:
                rows = inputs.locate(index.drafting_index([step - 1]), id_shift=1)
                layout = inputs.layout(spec, rows, index.runs([1] * len(hidden)))
                output = self._module.forward(
                    inputs.embed(spec, rows, id_shift=1), hidden, layout, self.cache.layers[0]
                )
