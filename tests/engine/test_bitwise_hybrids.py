"""A hybrid with heads of the published size, which on Hopper take the CUDA kernels, keeps its bits."""

import numpy as np
import pytest

from draftline.engine.request import Returns, Sampling
from tests.support.engine import random_ids, request, run, run_together, start_engine
from tests.support.tiny_hybrids import HybridMtp, write_hybrid

pytestmark = pytest.mark.gpu

HOT = {"sampling": Sampling(4.0, seed=5), "returns": Returns(generation_logits=True)}
ON_A_GPU = {"target_device": "cuda", "dtype": "bfloat16", "engine__max_batch_size": 4}


def test_drafts_neighbours_chunks_and_snapshots_change_no_bit(tmp_path):
    HybridMtp(write_hybrid(tmp_path, linear_key_head_dim=128, linear_value_head_dim=128)).save(tmp_path)
    prompts = [random_ids(length, length) for length in (1, 5, 131, 40)]
    with start_engine(tmp_path, engine__prefix_cache=False, **ON_A_GPU) as engine:
        assert engine.parts.exactness.holds
        plain = [run(engine, prompt, 24, **HOT) for prompt in prompts]

    with start_engine(tmp_path, "auto", engine__max_batch_tokens=64, **ON_A_GPU) as engine:
        for drafts in (3, 8, 7):  # After the first time, long prompts resume at a snapshot.
            answers = run_together(engine, [request(p, 24, num_draft_tokens=drafts, **HOT) for p in prompts])
            for answer, expected in zip(answers, plain, strict=True):
                assert answer.ids == expected.ids
                assert np.array_equal(answer.logits, expected.logits)
            assert any(answer.usage.accepted_draft_tokens for answer in answers)
        assert answers[2].usage.reused_blocks
