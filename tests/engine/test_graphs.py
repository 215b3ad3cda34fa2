"""Which CUDA graphs exist when."""

from itertools import cycle

import pytest

from draftline.engine.request import Guide, Penalties, Returns, Sampling
from draftline.rounds.spec import token_class
from tests.engine.conftest import start_tiny
from tests.support.engine import as_on_a_gpu, random_edits, random_ids, request, run_together, start_engine


def test_token_classes_are_few_and_waste_less_than_a_tile_or_an_eighth():
    classes = {tokens: token_class(tokens) for tokens in range(1, 16385)}
    assert all(0 <= size - tokens < max(128, tokens / 8) for tokens, size in classes.items())
    assert all(token_class(size) == size for size in classes.values())
    assert len(set(classes.values())) < 48


@pytest.mark.parametrize("drafter", ["none", "ngram", "eagle", "vanilla", "tree"])
def test_warm_up_covers_every_round_of_requests_that_leave_the_length_open(tiny, monkeypatch, drafter):
    with as_on_a_gpu(start_tiny(tiny, "cpu", drafter, engine__max_batch_size=5)) as engine:
        loop, used = engine.parts.loop, set()
        monkeypatch.setattr(loop.runner, "run", lambda spec, run=loop.runner.run: (used.add(spec), run(spec)))
        kinds = cycle([{}, {"sampling": Sampling(1.0)}, {"num_draft_tokens": 0}, {"returns": Returns(True)}])
        run_together(engine, [request(random_ids(1 + 9 * n, n), 5 + 2 * n, **next(kinds)) for n in range(9)])
        assert len(used) > 3
        assert used <= set(loop.planner.warm_up_specs())


@pytest.mark.gpu
@pytest.mark.parametrize("capture_all", [False, True])
def test_no_graph_is_captured_late_for_any_kind_of_request(tiny, capture_all):
    kinds = [{}, {"sampling": Sampling(1.0)}, {"edits": random_edits(5)}, {"penalties": Penalties(frequency=0.5)}]
    kinds += [{"guide": Guide("regex", "[a-z]*")}, {"returns": Returns(True, 3)}, {"num_draft_tokens": 0}]
    if capture_all:
        kinds += [{"num_draft_tokens": length} for length in (2, 7)]
    settings = {"engine__capture_all_graphs": capture_all, "engine__max_batch_size": 4, "engine__max_batch_tokens": 300}
    with start_engine(tiny.folder, tiny.root / "eagle", target_device="cuda", **settings) as engine:
        at_start = set(engine.parts.state.graphs.captured)
        for options in kinds:
            run_together(engine, [request(random_ids(1 + 31 * n, n), 5 + 3 * n, **options) for n in range(7)])
        assert set(engine.parts.state.graphs.captured) == at_start
