from types import SimpleNamespace

import pytest
import torch

from draftline.kernels.gpu import read_ahead
from draftline.kernels.gpu.tiles import ThinTile
from draftline.kernels.records import Linear, Packing


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    monkeypatch.setattr(read_ahead, "PACKED_LATE_MIB", 7)
    monkeypatch.setattr(read_ahead, "EARLY_MIB", 12)


def matrix(rows, row_bytes, dtype=torch.int32):
    return torch.empty(rows, row_bytes // dtype.itemsize, dtype=dtype, device="meta")


def test_a_packed_product_asks_for_the_start_of_the_next_ones_first_tiles():
    layer = Linear(matrix(4096, 4096), packing=Packing(None, 8, 128, 4096), following=matrix(28672, 4096))
    early, late = read_ahead.regions(32, layer, None)
    assert early is None
    assert (late.storage_offset(), late.shape) == (0, (14336, 128))
    assert read_ahead.regions(33, layer, None) == (None, None)
    assert read_ahead.regions(1, layer._replace(following=matrix(1024, 4096)), None) == (None, None)


def test_behind_adapters_it_asks_for_what_its_ring_has_no_room_for():
    layer, tile = Linear(matrix(4096, 8192, torch.bfloat16)), ThinTile(2, 512, 3)
    assert read_ahead.regions(32, layer, tile) == (None, None)
    adapted = layer._replace(addend=torch.empty(0))
    early, _ = read_ahead.regions(32, adapted, tile)
    assert (early.storage_offset(), early.shape) == (1536, (4096, 1536))
    assert read_ahead.regions(32, adapted, ThinTile(1, 2048, 2)) == (None, None)
