"""Small writes to the batch state, gathered."""

import pytest
import torch

from draftline.engine.runner.scatter import Scatter, words
from draftline.rounds.batch_config import INBOX_WRITES, BatchConfig
from draftline.rounds.batch_state import BatchState


@pytest.fixture
def state(device):
    config = BatchConfig(3, 16, 3 * INBOX_WRITES, 1, 8, 8, (), 0, 1, (), "float32", False)
    return BatchState(config, torch.zeros(config.nbytes, dtype=torch.uint8, device=device))


def deliver(scatter, state):
    scatter.flush()
    state.empty_inbox()


def test_writes_land_as_indexing_would_put_them_and_only_once(state):
    scatter, expected = Scatter(state), state.tables.clone()
    scatter.table(state.tables[1]).put(2, [7, -1, 9], start=1)
    scatter.table(state.tables[:, 3].T).put(4, [4, 5, 6])
    scatter.table(state.noise_keys[:, None].view(torch.int32)).put(2, words("q", -(2**62) - 5))
    expected[1, 2, 1:4], expected[:, 3, 4] = torch.tensor([7, -1, 9]), torch.tensor([4, 5, 6])
    deliver(scatter, state)
    assert torch.equal(state.tables, expected)
    assert state.noise_keys.tolist() == [0, 0, -(2**62) - 5, 0]

    state.tables.zero_()
    deliver(scatter, state)
    assert not state.tables.any()


def test_more_writes_than_the_inbox_holds_all_land(state):
    scatter, values = Scatter(state), list(range(1, 2 * INBOX_WRITES + 9))
    scatter.table(state.tokens).put(1, values)
    deliver(scatter, state)
    assert state.tokens[1, : len(values) + 1].tolist() == [*values, 0]


def test_a_write_cannot_spill_into_the_next_row(state):
    with pytest.raises(IndexError, match="do not fit"):
        Scatter(state).table(state.entries).put(0, [1, 2, 3], start=2)
