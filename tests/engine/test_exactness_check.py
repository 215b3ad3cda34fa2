"""The check at start finds kernels whose bits depend on the batch."""

import logging

import pytest
import torch

from draftline.kernels import kernels_for
from tests.support.engine import start_engine

ON_GPU = {"target_device": "cuda", "dtype": "bfloat16", "engine__max_batch_tokens": 16, "engine__max_batch_size": 1}


def test_nothing_is_promised_on_a_cpu(tiny):
    with start_engine(tiny.folder) as engine:
        assert engine.parts.exactness.holds is None


@pytest.mark.gpu
def test_it_holds_on_this_gpu(tiny, caplog):
    with caplog.at_level(logging.INFO, "draftline"), start_engine(tiny.folder, **ON_GPU) as engine:
        assert engine.parts.exactness.holds is True
    assert "exactness holds" in caplog.text


@pytest.mark.gpu
def test_one_bit_that_depends_on_the_batch_is_reported(tiny, caplog, monkeypatch):
    kernels = kernels_for(torch.device("cuda", 0))
    attend = kernels.attend

    def uneven(queries, *rest):
        attended = attend(queries, *rest)
        return (attended.view(torch.int16) ^ (len(queries) == 24)).view(attended.dtype)

    monkeypatch.setattr(kernels, "attend", uneven)
    with start_engine(tiny.folder, **ON_GPU) as engine:
        assert engine.parts.exactness.holds is False
    (warning,) = [record for record in caplog.records if "exactness does not hold" in record.message]
    assert warning.levelno == logging.WARNING
    assert "those in a batch of 24" in warning.message


@pytest.mark.gpu
def test_logits_that_overflow_prove_nothing(tiny, monkeypatch):
    kernels = kernels_for(torch.device("cuda", 0))
    attend = kernels.attend
    monkeypatch.setattr(kernels, "attend", lambda *given: attend(*given) * torch.inf)
    with start_engine(tiny.folder, **ON_GPU | {"dtype": "float16"}) as engine:
        assert engine.parts.exactness.holds is None
        assert "overflowed" in engine.parts.exactness.finding
