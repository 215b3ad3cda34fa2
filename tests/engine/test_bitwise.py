"""On a GPU a request's logits have the same bits however they are computed."""

import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from draftline.engine.request import ClientDrafts, Returns, Sampling
from draftline.models.checkpoint import locate
from scripts.benchmarks.checkpoints import write_head_shape, write_shape
from scripts.benchmarks.shapes import LLAMA_8B
from tests.engine.conftest import TREE
from tests.support.engine import random_ids, request, run, run_together, start_engine

pytestmark = [pytest.mark.gpu, pytest.mark.real_weights]

SMOLVLM = os.environ.get("DRAFTLINE_TEST_GPU_MODEL", "HuggingFaceTB/SmolVLM-500M-Instruct")
# It ends just short of a boundary between attention's spans, which the answer then crosses.
PROMPT = random_ids(245, below=40000)
# So hot that the noise decides, which makes a random head's drafts pass and the text ever new.
HOT = {"sampling": Sampling(temperature=30.0, seed=5)}
LOGITS = {"returns": Returns(generation_logits=True)}


@pytest.fixture(
    scope="module",
    params=[
        "smolvlm-bfloat16",
        "smolvlm-float16",
        "smolvlm-bfloat16-fp8",
        "8b-bfloat16",
        "8b-bfloat16-int4",
        "smolvlm-float16-fp8-kv8",
        "8b-bfloat16-int4-kv8",
    ],
)
def start(request, tmp_path_factory):
    model, dtype, *form = request.param.split("-")
    settings = {"target_device": "cuda", "dtype": dtype, "engine__kv_cache_gib": 2, "engine__max_batch_size": 64}
    folder, head = SMOLVLM, "mtp"
    if model == "8b":
        int4 = {"num_hidden_layers": 4, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
        shape = LLAMA_8B | int4 if "int4" in form else LLAMA_8B
        folder = write_shape(tmp_path_factory.mktemp("8b"), shape, locate(SMOLVLM))
        head = write_head_shape(tmp_path_factory.mktemp("head"), shape, 32768)
        settings |= {"engine__random_weights": True, "engine__kv_cache_gib": 4}
    if "fp8" in form:
        settings["quantize"] = "fp8"
    if "kv8" in form:
        settings["engine__kv_cache_dtype"] = "fp8"
    return lambda draft=head, **changes: start_engine(
        folder, draft, speculation__num_draft_tokens=0, **settings | changes
    )


@pytest.fixture(scope="module")
def engine(start):
    with start() as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(engine):
    return run(engine, PROMPT, 32, **HOT, **LOGITS)


def assert_same_bits(answer, plain, skip=0):
    assert answer.ids == plain.ids[skip:][: len(answer.ids)]
    assert np.array_equal(answer.logits, plain.logits[skip:][: len(answer.ids)])


@pytest.mark.parametrize("length", range(1, 9))
def test_any_draft_length(engine, plain, length):
    answer = run(engine, PROMPT, 32, num_draft_tokens=length, **HOT, **LOGITS)
    assert_same_bits(answer, plain)
    assert answer.usage.accepted_draft_tokens > 0
    greedy = [run(engine, PROMPT, 64, num_draft_tokens=k).ids for k in (0, length)]
    assert greedy[0] == greedy[1]


@pytest.mark.parametrize("batch", [2, 5, 17, 33, 64])
@pytest.mark.parametrize("length", [0, 5])
def test_any_neighbours(engine, plain, batch, length):
    others = [request(random_ids(9 + 7 * seed, seed + batch), 40, num_draft_tokens=length) for seed in range(batch - 1)]
    answers = run_together(engine, [*others, request(PROMPT, 32, num_draft_tokens=length, **HOT, **LOGITS)])
    assert_same_bits(answers[-1], plain)


def test_a_clients_drafts(engine, plain):
    answer = run(engine, PROMPT + plain.ids[:8], client_drafts=ClientDrafts(tuple(plain.ids[8:15])), **HOT, **LOGITS)
    assert len(answer.ids) == 8
    assert_same_bits(answer, plain, skip=8)


def test_trees_short_chunks_and_an_answer_resent_as_prompt(start, plain):
    with start(
        speculation__tree=TREE, engine__max_batch_tokens=50, engine__prefix_cache=False, engine__max_batch_size=1
    ) as other:
        answer = run(other, PROMPT, 32, num_draft_tokens=3, **HOT, **LOGITS)
        assert_same_bits(answer, plain)
        assert answer.usage.accepted_draft_tokens > 0
        assert_same_bits(run(other, PROMPT + plain.ids[:16], 16, **HOT, **LOGITS), plain, skip=16)


def test_bfloat16_is_no_further_from_float32_than_transformers_is():
    text = (
        "The ferry leaves at nine, and the river is wide where it meets the sea. Name twelve rivers and a town on each."
    )
    with start_engine(SMOLVLM, target_device="cuda", dtype="bfloat16", engine__max_batch_size=1) as engine:
        ids = engine.tokenizer.encode(text)
        ids += run(engine, ids, 200, sampling=Sampling(1.0)).ids
        ours = torch.from_numpy(run(engine, ids, 1, returns=Returns(context_logits=True)).updates[0].context_logits)

    def logits(dtype):
        model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype).cuda()
        return model(torch.tensor([ids]).cuda()).logits[0].detach().float().cpu()

    exact = logits(torch.float32)
    errors = [float((found - exact).norm() / exact.norm()) for found in (ours, logits(torch.bfloat16))]
    print(f"relative error: ours {errors[0]:.5f}, transformers {errors[1]:.5f}")
    assert errors[0] <= errors[1]
