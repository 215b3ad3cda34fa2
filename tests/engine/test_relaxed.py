import pytest
import torch

from draftline.engine.request import Sampling
from tests.support.engine import random_ids, run, start_engine
from tests.support.tiny_models import oracle_ids

BEGIN, END = 396, 397
PROMPT = random_ids(12)
NO_MARKERS = {"bad_ids": ((BEGIN,), (END,))}


@pytest.fixture(scope="module")
def start(tiny, device):
    def start(**relaxed):
        settings = {"target_device": device, "dtype": "float32", "engine__max_batch_size": 1}
        return start_engine(tiny.folder, tiny.root / "blurred", speculation__relaxed=relaxed, **settings)

    return start


def test_drafts_pass_only_if_they_are_nearly_the_best(start, tiny):
    with start(top_k=3, delta=0.1) as engine:
        answer = run(engine, PROMPT, 100, num_draft_tokens=4)
        assert run(engine, PROMPT, 100, num_draft_tokens=0).ids == oracle_ids(tiny.model, PROMPT, 100)
        sampled = [run(engine, PROMPT, 60, num_draft_tokens=k, sampling=Sampling(1.0)).ids for k in (0, 4)]
    probabilities = tiny.model(torch.tensor([PROMPT + answer.ids[:-1]])).logits[0, len(PROMPT) - 1 :].softmax(1)
    chosen = probabilities[range(100), answer.ids][:, None]
    assert set((probabilities > chosen).sum(1).tolist()) in ({0, 1}, {0, 1, 2})
    assert (probabilities - chosen).max() <= 0.1
    assert sampled[0] == sampled[1]


@pytest.mark.parametrize(
    ("markers", "is_relaxed"), [([], False), ([BEGIN], True), ([BEGIN, END], False), ([BEGIN, END, BEGIN], True)]
)
def test_the_prompts_last_marker_decides(start, markers, is_relaxed):
    with start(top_k=20, delta=1.0, begin_token=BEGIN, end_token=END) as engine:
        plain, drafted = (run(engine, markers + PROMPT, 60, num_draft_tokens=k, **NO_MARKERS).ids for k in (0, 4))
    assert (plain != drafted) == is_relaxed


def test_a_generated_marker_turns_it_on(start, tiny):
    first = oracle_ids(tiny.model, PROMPT, 1)[0]
    with start(top_k=20, delta=1.0, begin_token=first, end_token=END) as engine:
        assert run(engine, PROMPT, 60, num_draft_tokens=4).ids != oracle_ids(tiny.model, PROMPT, 60)
