"""Far past a window, logits have the same bits however they are reached, as the engine serves them on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftline.engine.request import Returns, Sampling
from draftline.kernels.records import PAGE
from draftline.prompts.prompt import Prompt
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, request, run, run_cramped, run_together, start_engine
from tests.support.tiny_gemmas import write_assistant, write_gemma
from tests.support.tiny_heads import write_own_head

pytestmark = pytest.mark.gpu

DEVICE, DTYPE, WINDOW, LENGTH, ANSWER = "cuda", "bfloat16", 200, 1270, 80
"""The answer crosses a span's end, and so does its window's start."""
SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": WINDOW}
SHAPES = {
    "gemma3": {"head_dim": 128, "query_pre_attn_scalar": 64},
    "gemma4_moe": {"head_dim": 256, "global_head_dim": 512},
}
"""The first takes the CUDA kernel and a tree, and the second OpenAI Triton's and the assistant."""
# So hot that the noise decides, which makes a random drafter's drafts pass.
HOT = {"sampling": Sampling(temperature=30.0, seed=5), "returns": Returns(generation_logits=True)}


@pytest.fixture(scope="module", params=[*SHAPES, *(f"{name}-fp8" for name in SHAPES)])
def served(request, tmp_path_factory):
    name, _, cache_dtype = request.param.partition("-")
    root, sizes = tmp_path_factory.mktemp("sliding"), SIZES | SHAPES[name]
    model, *_ = write_gemma(root / "target", name, hidden_size=256, intermediate_size=512, **sizes)
    settings = {"target_device": DEVICE, "dtype": DTYPE, "engine__max_batch_size": 4, "engine__max_batch_tokens": 100}
    settings["engine__kv_cache_dtype"] = cache_dtype or "auto"
    if name == "gemma3":
        write_own_head(root / "target", root / "draft")
        settings["speculation__tree"] = TREE
    else:
        write_assistant(root / "draft", model, hidden_size=64, intermediate_size=128, **sizes)
    ids = torch.tensor(random_ids(LENGTH))
    ids[1120:1210] = model.config.image_token_id
    rows = model.get_input_embeddings()(ids)
    rows[1120:1210] = torch.randn(90, 256, generator=torch.Generator().manual_seed(0))
    prompt = Prompt(ids.int().numpy(), rows)
    with start_engine(root / "target", root / "draft", speculation__num_draft_tokens=0, **settings) as engine:
        for entries in (engine.parts.target.cache.entries, engine.parts.target.cache.sliding_entries):
            entries.fill_(float("nan"))
        yield SimpleNamespace(engine=engine, model=model, prompt=prompt, plain=run(engine, prompt, ANSWER, **HOT))


def assert_same_bits(answer, plain, skip=0):
    assert answer.ids == plain.ids[skip:]
    assert np.array_equal(answer.logits, plain.logits[skip:])


def test_the_check_at_start_holds(served):
    assert served.engine.parts.exactness.holds and served.engine.parts.state.graphs.captured


def test_it_is_no_further_from_float32_than_transformers_is(served):
    if served.engine.settings.engine.kv_cache_dtype == "fp8":
        pytest.skip("test_fp8_cache.py has the oracle for this")
    model, ids = served.model, torch.tensor([*served.prompt.ids, *served.plain.ids[:-1]])
    rows = torch.cat([served.prompt.rows, model.get_input_embeddings()(ids[LENGTH:])])
    is_image = (ids == model.config.image_token_id) & (torch.arange(len(ids)) < LENGTH)
    kinds = {"token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids": is_image[None].long()}

    def logits(dtype):
        own = type(model).from_pretrained(served.engine.settings.model, dtype=dtype).requires_grad_(False)
        return own(inputs_embeds=rows[None].to(dtype), **kinds).logits[0, LENGTH - 1 :].float()

    exact, ours = logits(torch.float32), torch.from_numpy(served.plain.logits)
    # The median, since a near-tie between experts may spoil a row for either.
    errors = [
        float(((found - exact).norm(dim=1) / exact.norm(dim=1)).median()) for found in (ours, logits(torch.bfloat16))
    ]
    print(f"relative error: ours {errors[0]:.4f}, transformers {errors[1]:.4f}")
    assert errors[0] <= errors[1] < 0.05


@pytest.mark.parametrize("length", [2, 5])
def test_drafts(served, length):
    answer = run(served.engine, served.prompt, ANSWER, num_draft_tokens=length, **HOT)
    assert_same_bits(answer, served.plain)
    assert 0 < answer.usage.accepted_draft_tokens < answer.usage.draft_tokens


def test_a_cache_hit_and_an_answer_resent_as_prompt(served):
    prompt = Prompt(np.array([*served.prompt.ids, *served.plain.ids[:50]], np.int32), served.prompt.rows)
    run(served.engine, served.prompt, 1, cache_salt="resent")
    answer = run(served.engine, prompt, ANSWER - 50, cache_salt="resent", **HOT)
    assert_same_bits(answer, served.plain, skip=50)
    assert answer.usage.reused_blocks == LENGTH // PAGE


def test_other_chunks_among_neighbours(served):
    others = [request(random_ids(length, length), 90, num_draft_tokens=2) for length in (7, 333, 40)]
    asked = request(served.prompt, ANSWER, num_draft_tokens=2, cache_salt="crowd", **HOT)
    assert_same_bits(run_together(served.engine, [*others, asked])[-1], served.plain)


def test_preemption(served):
    engine, pool = served.engine, served.engine.parts.loop.scheduler.cache.sliding_pool
    asked = [request(random_ids(20, seed), 400, num_draft_tokens=2, **HOT) for seed in range(4)]
    alone = [run_together(engine, [each])[0] for each in asked]
    cramped = run_cramped(engine, asked, pool, 2 * WINDOW // PAGE + 8)
    for found, expected in zip(cramped, alone, strict=True):
        assert_same_bits(found, expected)
