"""Drafts a static tree, one level a step."""

import numpy as np
import torch
from torch.nn import functional

import draftline_ops
from draftline.drafters.heads.eagle import EagleDrafter
from draftline.drafters.network import add_noise
from draftline.kernels.records import upload
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class TreeDrafter(EagleDrafter):
    def attach(self, state: BatchState, blocks: int) -> None:
        super().attach(state, blocks)
        assert state.config.tree
        tree = self._tree = state.config.tree
        self._parent_nodes = upload(np.add(tree.parents, 1), state.device)
        self._cumsum = upload(tree.cumsum, state.device)
        self._levels = [
            [upload(table, state.device) for table in level] for level in zip(tree.gather, tree.top_k, strict=True)
        ]

    def _draft(self, spec: RoundSpec, output: torch.Tensor) -> None:
        state, tree, count = self._state, self._tree, len(output)
        root, readout = self._module.finish(output)
        hidden = root[:, None].expand(-1, tree.size + 1, -1)
        columns = torch.zeros(count, tree.size + 1, dtype=torch.int64, device=state.device)
        for level, (gather, top_k) in enumerate(self._levels):
            best = self._best_children(spec, readout, tree.depths if level else (0,)).view(count, -1, tree.max_top_k)
            if level:
                best = functional.pad(best, (0, 0, 0, 1))
            draftline_ops.extract_tree_tokens(
                best, columns, gather, top_k, self._cumsum, level, count, tree.depth, tree.size, tree.max_top_k
            )
            if level + 1 < tree.depth:
                inputs = columns[:, :-1].flatten().int(), hidden[:, self._parent_nodes].flatten(0, 1)
                output = self._run_nodes(
                    spec, np.arange(1, tree.size + 1), tree.depths, state.index(spec).nodes, *inputs
                )
                nodes, readout = self._module.finish(output)
                hidden = torch.cat([root[:, None], nodes.view(count, tree.size, -1)], dim=1)

        slots = state.batch[: spec.batch_size, None]
        places = torch.arange(tree.size, device=state.device)
        drafts = torch.where(places < state.history.draft_limit[slots], columns[:, :-1], -1)
        state.tokens[slots, state.history.lengths[slots].clamp(min=0) + places] = drafts.int()

    def _best_children(self, spec: RoundSpec, readout: torch.Tensor, depths: tuple[int, ...]) -> torch.Tensor:
        state, token_ids = self._state, self._head.token_ids
        logits = self._head.logits(0, readout)
        add_noise(state, spec, logits, token_ids, depths)
        best = logits.topk(self._tree.max_top_k).indices
        return best if token_ids is None else token_ids[best].long()
