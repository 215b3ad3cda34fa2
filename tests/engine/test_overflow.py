"""Activations that float16 cannot hold."""

import pytest
import torch

from draftline.errors import SetupError
from tests.support.engine import random_ids, run, start_engine
from tests.support.tiny_models import save_tiny_model

LOUD = 350


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only the token `LOUD` lights the last channel, which the first MLP then amplifies past 65,504."""
    folder = tmp_path_factory.mktemp("loud")
    model = save_tiny_model(folder)
    table, layer = model.get_input_embeddings().weight, model.model.layers[0]
    table[:, -1], table[LOUD, -1], layer.self_attn.o_proj.weight[-1] = 0, 100, 0
    layer.mlp.gate_proj.weight[:, -1] = layer.mlp.up_proj.weight[:, -1] = 100
    states = model(torch.tensor([[LOUD]]), output_hidden_states=True).hidden_states
    assert states[1].abs().max() > torch.finfo(torch.float16).max
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("draft", ["none", "ngram", "twin"])
def test_an_overflow_fails_its_request_alone_and_names_the_remedy(folder, device, draft, request):
    if device == "cuda":
        request.applymarker(pytest.mark.xfail(reason="the GPU's kernels saturate, and report nothing", strict=True))
    quiet = {"prompt": random_ids(20), "bad_ids": ((LOUD,),)}
    with start_engine(folder, folder if draft == "twin" else draft, target_device=device, dtype="float16") as engine:
        before = run(engine, **quiet).ids
        for options in ({"prompt": [1, LOUD, 2]}, {"prompt": [1, 2], "logit_bias": {LOUD: 100}}):
            with pytest.raises(SetupError, match=r"overflowed float16.*--dtype bfloat16"):
                run(engine, **options)
        assert run(engine, [1, 2], 1, logit_bias={LOUD: 100}).ids == [LOUD]
        assert run(engine, **quiet).ids == before
        assert engine.stats().used_blocks == 0


def test_the_remedy_works(folder, device):
    with start_engine(folder, target_device=device, dtype="bfloat16") as engine:
        assert len(run(engine, [1, LOUD, 2]).ids) == 16
