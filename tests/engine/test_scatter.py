"""Small writes to the batch state, gathered."""

import pytest
import torch

from draftline.engine.runner.scatter import Scatter


@pytest.fixture
def buffer(device):
    return torch.zeros(2048, dtype=torch.uint8, device=device)[256:]


def table_in(buffer):
    return buffer[512:752].view(torch.int32).view(3, 4, 5)


def test_writes_land_as_indexing_would_put_them_and_only_once(buffer):
    scatter, expected = Scatter(buffer), buffer.clone()
    scatter.put(table_in(buffer), (1, 2, 1), [7, -1, 9])
    scatter.put(table_in(buffer)[:, 3], (0, 4), [4, 5, 6], axis=0)
    table_in(expected)[1, 2, 1:4] = torch.tensor([7, -1, 9])
    table_in(expected)[:, 3, 4] = torch.tensor([4, 5, 6])
    scatter.flush()
    assert torch.equal(buffer, expected)

    buffer.zero_()
    scatter.flush()
    assert not buffer.any()


def test_a_write_cannot_spill_into_the_next_row(buffer):
    with pytest.raises(IndexError, match="do not fit"):
        Scatter(buffer).put(table_in(buffer), (0, 0, 3), [1, 2, 3])
