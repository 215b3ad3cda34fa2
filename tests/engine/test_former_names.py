"""A drafter written to the names of the first release still drafts."""

import pytest
import torch
from draftline.rounds.board import Board
from draftline.rounds.shape import Shape

from draftline.drafters.network import NetworkDrafter
from draftline.engine import placement
from draftline.rounds.inputs import Inputs
from draftline.rounds.stages import CacheCost
from tests.engine.conftest import start_tiny
from tests.support.engine import random_ids, request, run_together


class Echo:
    """Drafts the newest token again."""

    def cache_cost(self):
        return CacheCost("cpu", 0, 0)

    def attach(self, board, blocks):
        assert isinstance(board, Board) and board.features.shape[1] == len(board.spec.feature_layers)
        self.board = board

    def propose(self, shape):
        assert isinstance(shape, Shape)
        board = self.board
        for slot in board.batch[shape.unfinished : shape.batch_size].tolist():
            length = board.history.lengths[slot]
            board.tokens[slot, length : length + shape.proposals] = board.tokens[slot, length - 1]


class NearestEmbedding(NetworkDrafter):
    def _propose(self, shape):
        board = self._board
        assert isinstance(self._inputs, Inputs)
        rows = self._inputs.locate(board.index(shape).drafting_index([-1]))
        scores = -torch.cdist(self._inputs.embed(shape, rows), self._table)
        for step in range(shape.proposals):
            self._pick(shape, scores, None, step)


@pytest.mark.parametrize("has_network", [False, True])
def test_a_drafter_of_ones_own(tiny, monkeypatch, has_network):
    def load(settings, choice, target, live_vocab, decoder):
        own = NearestEmbedding(decoder.table, decoder.cache_shape, decoder.make_rope, None) if has_network else Echo()
        return own, None

    monkeypatch.setattr(placement, "load_drafter", load)
    with start_tiny(tiny, "cpu", "ngram") as engine:
        asked = [request(random_ids(size), 13, num_draft_tokens=3, logit_bias={9: 1e4}) for size in (3, 70)]
        answers = run_together(engine, asked)
    assert [(answer.ids, answer.usage.accepted_draft_tokens) for answer in answers] == [([9] * 13, 9)] * 2
