from types import SimpleNamespace

import pytest
import torch

from tests.support.engine import start_engine
from tests.support.tiny_blocks import VARIANTS, TinyBlocks
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import save_blurred_copy, save_tiny_model

TREE = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0], [1, 0, 0]]
DRAFTERS = ["twin", "blurred", "ngram", "eagle", "vanilla", "tree", "block"]


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models run fastest without OpenMP. An engine's thread keeps the count that it starts with."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A target, a draft model that pads its vocabulary differently, and three random heads."""
    root = tmp_path_factory.mktemp("tiny")
    model = save_tiny_model(root / "target")
    save_blurred_copy(model, root / "blurred", vocab_size=576)
    for name, modules in (("eagle", 1), ("vanilla", 3)):
        TinyHead("draftline", model, modules).save(root / "target", root / name)
    TinyBlocks(VARIANTS["speculators DSpark"], model).save(root / "target", root / "block")
    return SimpleNamespace(model=model, folder=root / "target", root=root)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def start_tiny(tiny, device, drafter, **settings):
    """Chunks are short and caches start as NaN."""
    draft = {"twin": tiny.folder, "tree": tiny.root / "eagle", "ngram": "ngram", "none": "none"}
    settings = {"engine__max_batch_tokens": 24, "engine__max_batch_size": 8, "dtype": "float32"} | settings
    settings.setdefault("speculation__tree_draft_tokens", 0)  # Timings would decide which rounds have them.
    engine = start_engine(
        tiny.folder,
        draft.get(drafter, tiny.root / drafter),
        target_device=device,
        speculation__tree=TREE if drafter == "tree" else None,
        **settings,
    )
    for stage in (engine.parts.target, engine.parts.drafter):
        if hasattr(stage, "cache"):
            stage.cache.entries.fill_(float("nan"))
            stage.cache.sliding_entries.fill_(float("nan"))
    return engine


@pytest.fixture(scope="session")
def engines(tiny, device):
    """Gives a shared engine by its drafter's name."""
    started = {}

    def get(drafter):
        if drafter not in started:
            started[drafter] = start_tiny(tiny, device, drafter)
        return started[drafter]

    yield get
    for engine in started.values():
        assert engine.stats().used_blocks == 0
        engine.close()


@pytest.fixture(params=DRAFTERS)
def engine(request, engines):
    return engines(request.param)
