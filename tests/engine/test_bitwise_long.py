"""Through the engine as it serves, logits have the same bits on both sides of every cut of attention's keys.

The text is made of random filler and, across each cut, of the model's own answer. Scoring it as one prompt gives the
logits that every other way to those positions must reproduce.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftline.engine.request import Returns, Sampling
from draftline.kernels.records import PAGE
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, request, run, run_cramped, run_together, start_engine
from tests.support.paged_text import cuts
from tests.support.rounding_cache import RoundingCache
from tests.support.tiny_heads import TinyHead
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.gpu

POSITIONS, ANSWER, DEVICE = 40_000, 16, "cuda"
SHAPES = {
    "8b's heads": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    "smolvlm's heads": {"num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64},
}
# So hot that the noise decides, which makes a random head's drafts pass.
HOT = {"sampling": Sampling(temperature=30.0, seed=5), "returns": Returns(generation_logits=True)}


@pytest.fixture(scope="module", params=[*SHAPES, "8b's heads, fp8"])
def saved(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("long")
    name, _, cache_dtype = request.param.partition(", ")
    sizes = {"hidden_size": 960, "intermediate_size": 512, "max_position_embeddings": 2**16, "initializer_range": 0.05}
    model = save_tiny_model(root / "target", **sizes | SHAPES[name])
    TinyHead("draftline", model, 1).save(root / "target", root / "head")
    settings = {"target_device": DEVICE, "dtype": "bfloat16", "speculation__num_draft_tokens": 0}
    settings |= {"engine__max_context": POSITIONS + 1000, "engine__kv_cache_gib": 2, "engine__max_batch_size": 8}
    settings["engine__kv_cache_dtype"] = cache_dtype or "auto"
    return SimpleNamespace(model=model, start=partial(start_engine, root / "target", root / "head", **settings))


@pytest.fixture(scope="module")
def engine(saved):
    with saved.start() as engine:
        yield engine


@pytest.fixture(scope="module")
def text(engine):
    ids, starts, answers = [], [cut - 4 - cut // 128 % 5 for cut in cuts(POSITIONS)], []
    for start in starts:
        ids += random_ids(start - len(ids), seed=start)
        answers.append(run(engine, ids, ANSWER, **HOT))
        ids += answers[-1].ids
    ids += random_ids(POSITIONS - len(ids))
    logits = run(engine, ids, 1, returns=Returns(context_logits=True)).updates[0].context_logits
    return SimpleNamespace(ids=ids, starts=starts, answers=answers, logits=logits)


def across_cuts(text, **options):
    return [request(text.ids[:start], ANSWER, **HOT | options) for start in text.starts]


def assert_as_in_the_prompt(text, answers):
    for start, answer in zip(text.starts, answers, strict=True):
        assert answer.ids == text.ids[start : start + ANSWER], start
        assert np.array_equal(answer.logits, text.logits[start - 1 : start + ANSWER - 1]), start


def test_plain_decoding_after_a_cached_prefix(engine, text):
    assert_as_in_the_prompt(text, text.answers)
    assert text.answers[-1].usage.reused_blocks * PAGE > 0.9 * text.starts[-1]
    assert engine.parts.state.graphs.captured


@pytest.mark.parametrize("length", [5, 8])
def test_drafts(engine, text, length):
    answers = [run_together(engine, [each])[0] for each in across_cuts(text, num_draft_tokens=length)]
    assert_as_in_the_prompt(text, answers)
    assert all(answer.usage.accepted_draft_tokens for answer in answers)


def test_a_crowd_of_trees_beside_prefills_in_other_chunks(saved, text, monkeypatch):
    with saved.start(speculation__tree=TREE, engine__prefix_cache=False, engine__max_batch_tokens=1000) as engine:
        runner, kinds = engine.parts.loop.runner, set()
        launch = runner.launch

        def note(plan, spec, *rest):
            kinds.add((bool(plan.prefills), bool(plan.decoding) and spec.tree))
            return launch(plan, spec, *rest)

        monkeypatch.setattr(runner, "launch", note)
        answers = run_together(engine, across_cuts(text, num_draft_tokens=3))
    assert_as_in_the_prompt(text, answers)
    assert all(answer.usage.accepted_draft_tokens for answer in answers)
    assert {(True, True), (False, True)} <= kinds


def test_preemption(engine, text):
    """The pool holds the three prompts, but only half of their answers."""
    lengths = [cuts(POSITIONS)[index] - 100 for index in (-1, -3, 9)]
    asked = [request([n + 1, *text.ids[:length]], 900, num_draft_tokens=3, **HOT) for n, length in enumerate(lengths)]
    alone = [run_together(engine, [each])[0] for each in asked]
    pool = engine.parts.loop.scheduler.cache.pool
    cramped = run_cramped(engine, asked, pool, (sum(lengths) + 1350) // PAGE)
    for found, expected in zip(cramped, alone, strict=True):
        assert np.array_equal(found.logits, expected.logits)


def test_a_long_text_is_no_further_from_float32_than_in_transformers(saved, text):
    ids = torch.tensor([text.ids[:12_000]], device=DEVICE)
    is_fp8 = saved.start.keywords["engine__kv_cache_dtype"] == "fp8"

    def logits(dtype):
        model = type(saved.model).from_pretrained(saved.start.args[0], dtype=dtype).to(DEVICE)
        # With a mask, sdpa gets the KV heads repeated, and then has a float32 kernel that keeps no scores.
        mask = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=DEVICE).tril()[None, None]
        with torch.no_grad():
            return (
                model(ids, attention_mask=mask, past_key_values=RoundingCache() if is_fp8 else None)
                .logits[0, -2000:]
                .float()
                .cpu()
            )

    exact, ours = logits(torch.float32), torch.from_numpy(text.logits[: ids.shape[1]][-2000:])
    errors = [float((found - exact).norm() / exact.norm()) for found in (ours, logits(torch.bfloat16))]
    print(f"relative error: ours {errors[0]:.5f}, transformers {errors[1]:.5f}")
    assert errors[0] <= errors[1]
