"""Drafts a tree for each sequence, which branches where the head is unsure (EAGLE-2). Other rounds get chains."""

import numpy as np
import torch

from draftline.drafters.heads.eagle import EagleDrafter
from draftline.drafters.network import add_noise
from draftline.kernels.records import Nodes, upload
from draftline.kernels.trees import BEAM, Candidates
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class DynamicTreeDrafter(EagleDrafter):
    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        depth = state.config.tree_depth
        size = len(state.tokens), 1 + depth * BEAM
        ids, ancestors = state.tokens.new_zeros(size), state.tokens.new_zeros(*size, depth + 1)
        self._candidates = Candidates(ids, state.logits.new_zeros(size), ancestors)
        depths = upload(np.tile(-(-np.arange(size[1]) // BEAM), size[0]), state.device)
        self._tables = Nodes(depths, ancestors.flatten(0, 1), per_slot=size[1])

    def _propose(self, spec: RoundSpec) -> None:
        if not spec.tree:
            super()._propose(spec)
            return
        # The accepted path has moved to the first of each tree's rows, and no other row is of use.
        path = spec._replace(drafts=self._state.config.tree_depth, tree=False)
        features = self._state.features[: spec.num_tokens].unflatten(0, (spec.batch_size, -1))[:, : path.width]
        if (output := self._catch_up(path, features.flatten(0, 1).contiguous())) is not None:
            self._grow(spec, output)

    def _grow(self, spec: RoundSpec, output: torch.Tensor) -> None:
        state, head, batch = self._state, self._head, self._state.batch[: spec.batch_size]
        depth = spec.proposals or 0
        for level in range(depth):
            hidden, readout = self._module.finish(output)
            logits = head.logits(0, readout)
            add_noise(state, spec, logits, head.token_ids, [level] * (len(logits) // len(batch)))
            ids, parents = state.kernels.grow_trees(self._candidates, batch, logits, head.token_ids, hidden, level)
            if level + 1 < depth:
                nodes = 1 + level * BEAM + np.arange(BEAM)
                output = self._run_nodes(spec, nodes, [level + 1] * BEAM, self._tables, ids, parents)
        state.kernels.prune_trees(self._candidates, state.history, batch, state.trees, depth)
