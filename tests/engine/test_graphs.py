"""Which CUDA graphs exist when."""

import pytest

from draftline.engine.request import Penalties, Sampling
from draftline.rounds.layers import row_class
from tests.engine.test_embeddings import random_edits
from tests.support.engine import random_ids, request, run_together, start_engine


def test_row_classes_are_few_and_waste_less_than_a_tile_or_an_eighth():
    classes = {rows: row_class(rows) for rows in range(1, 16385)}
    assert all(0 <= size - rows < max(128, rows / 8) for rows, size in classes.items())
    assert all(row_class(size) == size for size in classes.values())
    assert len(set(classes.values())) < 48


@pytest.mark.gpu
@pytest.mark.parametrize("capture_all", [False, True])
def test_no_graph_is_captured_late_for_default_requests_or_with_all_captured(tiny, capture_all):
    kinds = [{}]
    if capture_all:
        kinds += [{"sampling": Sampling(1.0)}, {"edits": random_edits(5)}, {"penalties": Penalties(frequency=0.5)}]
        kinds += [{"num_draft_tokens": length} for length in (0, 2, 7)]
    settings = {"engine__capture_all_graphs": capture_all, "engine__max_batch_size": 4, "engine__max_batch_tokens": 300}
    with start_engine(tiny.folder, tiny.root / "eagle", target_device="cuda", **settings) as engine:
        at_start = set(engine.parts.state.graphs.captured)
        for options in kinds:
            run_together(engine, [request(random_ids(1 + 31 * n, n), 5 + 3 * n, **options) for n in range(7)])
        assert set(engine.parts.state.graphs.captured) == at_start
