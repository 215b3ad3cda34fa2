"""The comparison that each language family must pass."""

import numpy as np
import torch

from draftline.engine.request import Returns
from tests.support.engine import run


def check_answers(engine, model, prompt, expected):
    """Plain and with drafts, of which some must pass and some not. `expected` is `model`'s greedy answer."""
    plain = run(engine, prompt, len(expected), num_draft_tokens=0, returns=Returns(generation_logits=True))
    assert plain.ids == expected
    for count in (2, 5):
        answer = run(engine, prompt, len(expected), num_draft_tokens=count)
        assert answer.ids == expected
        assert 0 < answer.usage.accepted_draft_tokens < answer.usage.draft_tokens
    logits = model(torch.tensor([prompt + expected[:-1]])).logits[0, len(prompt) - 1 :]
    np.testing.assert_allclose(plain.logits, logits, atol=1e-3)
