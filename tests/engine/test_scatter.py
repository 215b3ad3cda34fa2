"""Small writes to the batch state, gathered."""

import pytest
import torch

from draftline.engine.runner.scatter import Scatter
from draftline.rounds.batch_state import INBOX_WRITES, BatchConfig, BatchState


@pytest.fixture
def state(device):
    config = BatchConfig(3, 16, 3 * INBOX_WRITES, 1, 8, 8, (), 0, 1, (), "float32", False)
    return BatchState(config, torch.zeros(config.nbytes, dtype=torch.uint8, device=device))


def deliver(scatter, state):
    scatter.flush()
    state.empty_inbox()


def test_writes_land_as_indexing_would_put_them_and_only_once(state):
    scatter, expected = Scatter(state), state.tables.clone()
    scatter.put(state.tables, (1, 2, 1), [7, -1, 9])
    scatter.put(state.tables[:, 3], (0, 4), [4, 5, 6], axis=0)
    scatter.put_wide(state.noise_keys, 2, -(2**62) - 5)
    expected[1, 2, 1:4], expected[:, 3, 4] = torch.tensor([7, -1, 9]), torch.tensor([4, 5, 6])
    deliver(scatter, state)
    assert torch.equal(state.tables, expected)
    assert state.noise_keys.tolist() == [0, 0, -(2**62) - 5, 0]

    state.tables.zero_()
    deliver(scatter, state)
    assert not state.tables.any()


def test_more_writes_than_the_inbox_holds_all_land(state):
    scatter, values = Scatter(state), list(range(1, 2 * INBOX_WRITES + 9))
    scatter.put(state.tokens, (1, 0), values)
    deliver(scatter, state)
    assert state.tokens[1, : len(values) + 1].tolist() == [*values, 0]


def test_a_write_cannot_spill_into_the_next_row(state):
    with pytest.raises(IndexError, match="do not fit"):
        Scatter(state).put(state.entries, (0, 2), [1, 2, 3])
