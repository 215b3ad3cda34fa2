"""Decides which drafts stand, and appends the result to each sequence on the board."""

import numpy as np
import torch

import draftline_ops
from draftline.engine.sampling.relaxed import RelaxedAcceptance
from draftline.engine.sampling.windows import Windows
from draftline.engine.sequence import Sequence
from draftline.rounds.batch_state import Board
from draftline.rounds.spec import Shape


class Acceptor:
    def __init__(self, board: Board, relaxed: RelaxedAcceptance | None, windows: Windows | None) -> None:
        self._board, self._relaxed, self._windows = board, relaxed, windows
        self._chosen = torch.zeros(len(board.logits), dtype=torch.int32, device=board.device)
        """The target's own token for each row of logits."""

    def admit(self, sequence: Sequence) -> None:
        if self._relaxed:
            self._relaxed.admit(sequence)
        if self._windows:
            self._windows.admit(sequence)

    def accept(self, shape: Shape) -> None:
        if shape.is_static:  # Edits are behind us, so they need no graph of their own here.
            shape = shape._replace(edited=False)
        self._board.graphs.run("accept", shape, self._accept)

    def _accept(self, shape: Shape) -> None:
        board, index = self._board, self._board.index(shape)
        logits = board.logits[: shape.logit_rows]
        if shape.sampled:
            choices = board.locate(index.choices)
            board.kernels.perturb(logits, board.sampling, choices.slots, choices.positions)
        drafts = board.locate(index.drafts).ids if shape.generating and shape.drafts else self._chosen[:0]
        accepted, counts = draftline_ops.accept_greedy(
            logits, drafts, self._chosen, shape.drafts, shape.batch_size, len(shape.chunks), logits.shape[1]
        )
        if shape.tree and shape.generating:
            self._follow_trees(shape, drafts.view(shape.generating, -1), accepted, counts)
        done = slice(shape.unfinished, shape.batch_size)
        if self._relaxed and not shape.strict and shape.unfinished < shape.batch_size:
            self._relaxed.accept(shape, logits, drafts, accepted[done], counts[done])
        if self._windows and shape.proposals:
            self._windows.advance(shape, accepted, counts)
        if shape.unfinished < shape.batch_size:
            board.kernels.commit(
                board.history, board.batch[done], accepted[done], counts[done], shape.drafts, board.report[done]
            )

    def _follow_trees(self, shape: Shape, drafts: torch.Tensor, accepted: torch.Tensor, counts: torch.Tensor) -> None:
        """Replaces the chain verdict with the deepest node whose whole path the target would have chosen."""
        board, index, contexts = self._board, self._board.index(shape), len(shape.chunks)
        tree = board.spec.tree
        assert tree and index.tree_rows
        _, depths, ancestors = index.tree_rows
        chosen = self._chosen[contexts : shape.logit_rows].view(shape.generating, shape.width)
        parents = index.constant("parents", lambda: np.add(tree.parents, 1))
        agrees = torch.nn.functional.pad(drafts == chosen[:, parents], (1, 0), value=True)
        depth, deepest = (agrees[:, ancestors].all(dim=2) * depths).max(dim=1)
        paths, steps = ancestors[deepest], ancestors.shape[1]
        board.paths[: shape.generating, :steps] = paths
        accepted[contexts:, :steps], counts[contexts:] = chosen.gather(1, paths.long()), depth + 1
        features = board.features[shape.context_rows : shape.rows].view(shape.generating, shape.width, -1)
        features[:, :steps] = features.gather(1, paths.long()[:, :, None].expand(-1, -1, features.shape[2]))
