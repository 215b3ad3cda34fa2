"""On a GPU a request's logits have the same bits beside any adapters, and the base's are those without the feature."""

import numpy as np
import pytest

from draftline.engine.request import Returns, Sampling
from scripts.benchmarks.adapters import write_adapter
from scripts.benchmarks.checkpoints import write_head_shape, write_shape
from scripts.benchmarks.shapes import LLAMA_8B
from tests.support.engine import random_ids, request, run, run_together, start_engine
from tests.support.tiny_tokenizers import byte_level_tokenizer

pytestmark = pytest.mark.gpu

SHAPE = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 1024}
ADAPTERS = {"a": {}, "high": {"rank": 40}, "few": {"rank": 8, "only": ("q_proj", "v_proj")}, "b": {}, "c": {}}
NAMES = ["", *ADAPTERS]
PROMPT = random_ids(300)
# So hot that the noise decides, which makes a random head's drafts pass.
OPTIONS = {"sampling": Sampling(temperature=30.0, seed=5), "returns": Returns(generation_logits=True)}


@pytest.fixture(
    scope="module",
    params=[("bfloat16", None, "auto"), ("float16", "fp8", "auto"), ("bfloat16", "fp8", "fp8")],
    ids=["bfloat16", "float16 on fp8", "fp8 cache"],
)
def start(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    byte_level_tokenizer().save_pretrained(root / "tokenizer")
    folder, head = write_shape(root / "base", SHAPE, root / "tokenizer"), write_head_shape(root / "head", SHAPE, 512)
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        write_adapter(root / "adapters" / name, SHAPE, seed, **options)
    settings = {
        "target_device": "cuda",
        "dtype": request.param[0],
        "quantize": request.param[1],
        "engine__kv_cache_dtype": request.param[2],
        "engine__random_weights": True,
        "engine__prefix_cache": False,
        "engine__max_batch_size": 48,
        "engine__max_batch_tokens": 384,
        "speculation__num_draft_tokens": 0,
        "lora__adapter_dir": str(root / "adapters"),
        "lora__max_adapters": 4,
    }
    return lambda **changes: start_engine(folder, head, **settings | changes)


@pytest.fixture(scope="module")
def engine(start):
    with start() as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(engine):
    return {name: run(engine, PROMPT, 16, lora=name, **OPTIONS).logits for name in NAMES}


def assert_same_bits(engine, alone, names, **options):
    answers = run_together(engine, [request(PROMPT, 16, lora=name, **OPTIONS, **options) for name in names])
    differing = {
        (number, name): np.nanmax(np.abs(one.logits - alone[name]), -1).tolist()
        for number, (name, one) in enumerate(zip(names, answers, strict=True))
        if not np.array_equal(one.logits, alone[name])
    }
    assert not differing, f"the largest difference at each token: {differing}"
    return answers


def test_each_adapter_has_its_own_logits(alone):
    assert len({logits.tobytes() for logits in alone.values()}) == len(NAMES)


@pytest.mark.parametrize("batch", [1, 6, 20, 48])
@pytest.mark.parametrize("length", [0, 2, 7])
def test_any_neighbours_and_draft_length(engine, alone, batch, length):
    """The larger batches have only as many adapters as there is room for, so that they do run at once."""
    names = ["high"] if batch == 1 else NAMES if batch == 6 else (NAMES[:5] * 10)[:batch]
    answers = assert_same_bits(engine, alone, names, num_draft_tokens=length)
    assert not length or any(answer.usage.accepted_draft_tokens for answer in answers)


def test_many_runs_of_few_rows(engine, alone):
    """A race between neighbouring kernels shows in a few runs of a hundred."""
    for _ in range(200):
        assert_same_bits(engine, alone, NAMES[:5], num_draft_tokens=0)


def test_short_chunks(start, alone):
    with start(engine__max_batch_tokens=50, engine__max_batch_size=4, engine__cuda_graphs=False) as other:
        assert_same_bits(other, alone, NAMES)


def test_a_server_without_adapters(start, alone):
    with start(lora__adapter_dir=None, engine__max_batch_size=1) as other:
        assert_same_bits(other, alone, [""])
