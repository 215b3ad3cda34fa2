import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from draftline.engine import beams
from draftline.engine.request import Returns
from tests.support.engine import random_ids, request, run, run_together


def test_each_beam_has_the_models_own_scores(engines, tiny):
    prompt, returns = random_ids(9), Returns(True, 2, generation_logits=True)
    for answer in run_together(engines("none"), [request(prompt, 6, beam_width=3, num_sequences=3, returns=returns)]):
        logits = tiny.model(torch.tensor([prompt + answer.ids[:-1]])).logits[0, len(prompt) - 1 :]
        (update,) = answer.updates
        np.testing.assert_allclose(answer.logits, logits, atol=1e-3)
        np.testing.assert_allclose(update.log_probs, logits.log_softmax(1)[range(6), answer.ids], atol=1e-3)
        assert [list(top) for top in update.top_log_probs] == logits.topk(2).indices.tolist()


def test_log_probabilities_keep_no_steps_logits_alive(engines, monkeypatch):
    steps, alive, extend = [], [], beams.BeamSearch._extend

    def watched(search, logits):
        alive.append(sum(not step.expired() for step in steps))
        steps.append(StorageWeakRef(logits.untyped_storage()))
        extend(search, logits)

    monkeypatch.setattr(beams.BeamSearch, "_extend", watched)
    run(engines("none"), random_ids(9), 8, beam_width=2, returns=Returns(log_probs=True))
    assert alive == [0] * 8
