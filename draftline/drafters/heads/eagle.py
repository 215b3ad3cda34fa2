"""Drafts a chain by running one module again and again (MTP-Eagle, EAGLE, EAGLE-3)."""

import numpy as np
import torch

from draftline.drafters.network import NetworkDrafter
from draftline.kernels.records import Layout, Nodes, Rows, Runs, TreeRows
from draftline.models.heads.head import DraftHead
from draftline.rounds.index import Offsets
from draftline.rounds.spec import RoundSpec


class EagleDrafter(NetworkDrafter):
    def __init__(self, head: DraftHead, hook: str | None) -> None:
        super().__init__(head.table, head.cache_shape(len(head.windows)), head.make_rope, hook)
        self._head, self._module = head, head.modules[0]

    def _propose(self, spec: RoundSpec) -> None:
        if (output := self._catch_up(spec, self._state.features[: spec.num_tokens])) is not None:
            self._draft(spec, output)

    def _catch_up(self, spec: RoundSpec, features: torch.Tensor) -> torch.Tensor | None:
        """Pairs each of the target's tokens with the one after it. Rejected ones are overwritten later. Returns the
        output for each entry's newest, if drafts are wanted."""
        state, inputs = self._state, self._inputs
        packing = state.packing(spec, after_commit=True)
        rows = inputs.locate(packing.chain_rows, before_commit=True, id_shift=1)
        given, given_next = state.given_index[:, : spec.num_tokens] if spec.given else (None, None)
        if given_next is not None and self._head.embeds_placeholders:
            given_next = torch.where(rows.ids >= 0, -1, given_next)
        layouts = self._layouts(spec, rows, packing.chain_runs, given)
        embedded = inputs.embed(spec, rows, given_next, id_shift=1)
        hidden = self._head.fuse(features)
        if not spec.proposals:
            self._module.remember(embedded, hidden, layouts, self.cache.layers)
            return None
        output = self._module.forward(embedded, hidden, layouts, self.cache.layers)
        return output.index_select(0, packing.newest_tokens(state.report))

    def _draft(self, spec: RoundSpec, output: torch.Tensor) -> None:
        inputs, index = self._inputs, self._state.index(spec)
        for step in range(spec.proposals or 0):
            hidden, readout = self._module.finish(output)
            self._pick(spec, self._head.logits(0, readout), self._head.token_ids, step)
            if step + 1 != spec.proposals:
                rows = inputs.locate(index.drafting_index([step - 1]), id_shift=1)
                layouts = self._layouts(spec, rows, index.runs([1] * len(hidden)))
                output = self._module.forward(inputs.embed(spec, rows, id_shift=1), hidden, layouts, self.cache.layers)

    def _run_nodes(
        self, spec: RoundSpec, nodes: np.ndarray, depths: Offsets, tree: Nodes, ids: torch.Tensor, parents: torch.Tensor
    ) -> torch.Tensor:
        """Feeds these nodes of each entry's tree their parents' hidden states. The root is the head's newest row,
        two before the length."""
        index, count = self._state.index(spec), spec.batch_size
        rows = self._inputs.locate(index.drafting_index(nodes - 2, np.subtract(depths, 2)))._replace(ids=ids)
        tree_rows = TreeRows(index.constant(("draft nodes", *nodes), lambda: np.tile(nodes, count)), *tree)
        layouts = self._layouts(spec, rows, index.runs([len(nodes)] * count), tree=tree_rows)
        return self._module.forward(self._inputs.embed(spec, rows, id_shift=1), parents, layouts, self.cache.layers)

    def _layouts(
        self, spec: RoundSpec, rows: Rows, runs: Runs, given: torch.Tensor | None = None, tree: TreeRows | None = None
    ) -> list[Layout]:
        """One for each layer. Like `Inputs.layout`, it must come before `embed`."""
        full = self._inputs.layout(spec, rows, runs, given, tree)
        return [full.within(window) if window else full for window in self._head.windows]
