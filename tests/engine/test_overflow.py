"""Activations that float16 cannot hold."""

import queue
from functools import partial

import pytest

from draftline.engine.request import ClientDrafts, Returns, Sampling
from draftline.errors import SetupError
from tests.support.engine import as_on_a_gpu, random_ids, request, run, run_together, start_engine
from tests.support.tiny_hybrids import HybridMtp, write_hybrid
from tests.support.tiny_latents import write_latent
from tests.support.tiny_models import rewrite, save_tiny_model

LOUD = 350
QUIET = {"bad_ids": ((LOUD,),)}
REMEDY = r"overflowed float16.*--dtype bfloat16"
# In a third layer's keys, what a token did to those before it would outlast its request.
DEEP = {"num_hidden_layers": 3}
# Sizes that the CUDA kernels take.
WIDE = DEEP | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
HYBRID = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
MODELS = {
    "small": partial(save_tiny_model, **DEEP),
    "wide": partial(save_tiny_model, **WIDE),
    "hybrid mixture": lambda folder: HybridMtp(write_hybrid(folder, has_experts=True, **HYBRID)).save(folder),
    "latent": partial(write_latent, model_type="glm4_moe_lite", **DEEP),
    "through transformers": partial(save_tiny_model, model_type="olmo", **DEEP),
}


def make_loud(tensors):
    """Only the token `LOUD` lights the last channel, which the first MLP then amplifies past 65,504."""
    for name, tensor in tensors.items():
        is_first = name.startswith("model.layers.0.")
        if "embed_tokens" in name:
            tensor[:, -1], tensor[LOUD, -1] = 0, 100
        elif is_first and name.endswith(("o_proj.weight", "out_proj.weight")):
            tensor[-1] = 0
        elif is_first and ("gate_proj" in name or "up_proj" in name):
            tensor[..., -1] = 100


def start(folder, model, device, draft="none", dtype="float16", **settings):
    MODELS[model](folder)
    rewrite(folder, make_loud)
    settings |= {"engine__max_batch_size": 4, "engine__max_batch_tokens": 128}
    engine = start_engine(folder, folder if draft == "twin" else draft, target_device=device, dtype=dtype, **settings)
    return as_on_a_gpu(engine) if device == "cpu" else engine


def fails(engine, prompt, **options):
    with pytest.raises(SetupError, match=REMEDY):
        run(engine, prompt, **options)


@pytest.mark.parametrize(
    ("model", "draft"),
    [("small", "none"), ("small", "ngram"), ("wide", "twin"), ("hybrid mixture", "auto"), ("latent", "none")],
)
def test_an_overflow_fails_its_request_alone_and_names_the_remedy(tmp_path, device, model, draft):
    quiet = random_ids(40)
    with start(tmp_path, model, device, draft) as engine:
        expected = run(engine, quiet, 8, cache_salt="first", **QUIET).ids
        for _ in range(2):  # The second finds the overflow in the prefix cache.
            fails(engine, [*quiet, LOUD, *random_ids(30)])
        assert run(engine, quiet, 8, **QUIET).ids == expected  # From the blocks before the overflow.

        fails(engine, [1, 2], logit_bias={LOUD: 100})
        fails(engine, [1, LOUD, 2], sampling=Sampling(0.8, 20, 0.9), returns=Returns(top_log_probs=3))
        assert run(engine, quiet, 8, cache_salt="next", **QUIET).ids == expected  # In that slot and that block.
        assert run(engine, [1, 2], 1, logit_bias={LOUD: 100}).ids == [LOUD]
        assert run(engine, quiet, client_drafts=ClientDrafts((LOUD,)), **QUIET).ids == expected[:1]

        outcomes = queue.SimpleQueue()
        engine.submit(request([LOUD, *random_ids(150)]), outcomes.put)  # Its last chunk leaves room for neighbours.
        neighbours = run_together(engine, [request(quiet, 8, cache_salt=salt, **QUIET) for salt in "ab"])
        assert [answer.ids for answer in neighbours] == [expected] * 2
        with pytest.raises(SetupError, match=REMEDY):
            raise outcomes.get(timeout=60)
        assert engine.stats().used_blocks == 0


def test_a_model_that_runs_through_transformers_keeps_a_shared_prefix_sound(tmp_path, device):
    with start(tmp_path, "through transformers", device) as engine:
        fails(engine, [*random_ids(40), LOUD])
        assert run(engine, random_ids(40), 1).usage.reused_blocks == 2


def test_an_fp8_cache_hands_an_overflow_on_to_later_tokens(tmp_path, device):
    with start(tmp_path, "wide", device, engine__kv_cache_dtype="fp8") as engine:
        fails(engine, [*random_ids(40), LOUD, 2])
        assert run(engine, random_ids(40), 1).usage.reused_blocks == 2


def test_the_remedy_works(tmp_path, device):
    with start(tmp_path, "small", device, dtype="bfloat16") as engine:
        assert len(run(engine, [1, LOUD, 2]).ids) == 16
