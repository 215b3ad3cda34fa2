"""Decides which drafts stand, and appends the result to each sequence on the batch state."""

import numpy as np
import torch

import draftline_ops
from draftline.engine.sampling.relaxed import RelaxedAcceptance
from draftline.engine.sampling.windows import Windows
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import BatchState
from draftline.rounds.spec import RoundSpec


class Acceptor:
    def __init__(self, state: BatchState, relaxed: RelaxedAcceptance | None, windows: Windows | None) -> None:
        self._state, self._relaxed, self._windows = state, relaxed, windows
        self._chosen = torch.zeros(len(state.logits), dtype=torch.int32, device=state.device)
        """The target's own token for each row of logits."""

    def admit(self, sequence: Sequence) -> None:
        if self._relaxed:
            self._relaxed.admit(sequence)
        if self._windows:
            self._windows.admit(sequence)

    def accept(self, spec: RoundSpec) -> None:
        if spec.is_static:  # Edits are behind us, so they need no graph of their own here.
            spec = spec._replace(edited=False)
        self._state.graphs.run("accept", spec, self._accept)

    def _accept(self, spec: RoundSpec) -> None:
        state, index = self._state, self._state.index(spec)
        logits = state.logits[: spec.logit_rows]
        if spec.sampled:
            choices = state.locate(index.choices)
            state.kernels.perturb(logits, state.sampling, choices.slots, choices.positions)
        drafts = state.locate(index.drafts).ids if spec.decoding and spec.drafts else self._chosen[:0]
        accepted, counts = draftline_ops.accept_greedy(
            logits, drafts, self._chosen, spec.drafts, spec.batch_size, len(spec.chunks), logits.shape[1]
        )
        if spec.tree and spec.decoding:
            self._follow_trees(spec, drafts.view(spec.decoding, -1), accepted, counts)
        done = slice(spec.unfinished, spec.batch_size)
        if self._relaxed and not spec.strict and spec.unfinished < spec.batch_size:
            self._relaxed.accept(spec, logits, drafts, accepted[done], counts[done])
        if self._windows and spec.proposals:
            self._windows.advance(spec, accepted, counts)
        if spec.unfinished < spec.batch_size:
            state.kernels.commit(
                state.history, state.batch[done], accepted[done], counts[done], spec.drafts, state.report[done]
            )

    def _follow_trees(
        self, spec: RoundSpec, drafts: torch.Tensor, accepted: torch.Tensor, counts: torch.Tensor
    ) -> None:
        """Replaces the chain verdict with the deepest node whose whole path the target would have chosen."""
        state, index, contexts = self._state, self._state.index(spec), len(spec.chunks)
        tree = state.config.tree
        assert tree and index.tree_rows
        _, depths, ancestors = index.tree_rows
        chosen = self._chosen[contexts : spec.logit_rows].view(spec.decoding, spec.width)
        parents = index.constant("parents", lambda: np.add(tree.parents, 1))
        agrees = torch.nn.functional.pad(drafts == chosen[:, parents], (1, 0), value=True)
        depth, deepest = (agrees[:, ancestors].all(dim=2) * depths).max(dim=1)
        paths, steps = ancestors[deepest], ancestors.shape[1]
        state.paths[: spec.decoding, :steps] = paths
        accepted[contexts:, :steps], counts[contexts:] = chosen.gather(1, paths.long()), depth + 1
        features = state.features[spec.num_prefill_tokens : spec.num_tokens].view(spec.decoding, spec.width, -1)
        features[:, :steps] = features.gather(1, paths.long()[:, :, None].expand(-1, -1, features.shape[2]))
