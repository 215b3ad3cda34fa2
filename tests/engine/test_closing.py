import gc
import weakref

import pytest

from tests.engine.conftest import start_tiny
from tests.support.engine import random_ids, run


@pytest.mark.parametrize("drafter", ["none", "twin", "eagle", "block"])
def test_a_closed_engine_frees_its_cache_without_the_garbage_collector(tiny, request, drafter):
    gc.disable()
    request.addfinalizer(gc.enable)
    with start_tiny(tiny, "cpu", drafter) as engine:
        run(engine, random_ids(9))
        cache = weakref.ref(engine.parts.target.cache)
    del engine
    assert cache() is None
